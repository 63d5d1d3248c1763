"""The constrained-decoding backend for vLLM and SGLang.

A request's `RequestSource` is looked up in the `TableRegistry`, which loads a prebuilt artifact or
has a worker process compile one. `admit_request` then rejects the request or returns its
`RequestConstraint`. These modules are independent of the server. The subpackages `vllm` and
`sglang` adapt them to each server, and `plugins` holds the entry points.
"""
