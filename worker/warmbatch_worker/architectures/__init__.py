"""What the worker knows of each model type, as `model_type` in a `config.json` names it.

A type without a row still generates text on the padded engine and on vLLM, though on Gaudi only if that engine is
asked for. A row adds the faster paths, and the tests compare each path that a row claims with transformers' own output.
"""
