from fsmcli import main

main()
