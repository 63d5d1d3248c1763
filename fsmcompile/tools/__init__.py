"""Convert tool definitions to the schema of one call, or to the structural tag of a reply."""

from fsmcompile.tools.call import tools_schema
from fsmcompile.tools.definitions import Tool, read_tools
from fsmcompile.tools.families import FAMILIES
from fsmcompile.tools.reply import reply_tag

__all__ = ["FAMILIES", "Tool", "read_tools", "reply_tag", "tools_schema"]
