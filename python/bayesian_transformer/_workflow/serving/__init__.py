"""A model behind HTTP. It needs the `workflow` extra."""

from bayesian_transformer._workflow.serving.server import serve

__all__ = ["serve"]
