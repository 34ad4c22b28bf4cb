"""The test modules import SGLang, so the stand-ins and the plug-ins come first, as they do in a server."""

import importlib

import torch

if not torch.cuda.is_available():
    importlib.import_module("tests.servers.sglang.stand_ins")
importlib.import_module("sglang.srt.plugins").load_plugins()
