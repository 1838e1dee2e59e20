"""The operator's Python client. See `docs/api.md` for examples and `operator.proto` for fields."""

from fedmend.client.operator import Operator, to_dict

__all__ = ["Operator", "to_dict"]
