"""The functions and objects that a configuration names: activations, losses, optimizers and the like."""

import re
from typing import Any, NamedTuple

from flatgrad.errors import UnsupportedError
from flatgrad.formats.dl4j.schema import Json, get
from flatgrad.formats.keras.keys import require_known
from flatgrad.formats.keras.specs import decoded

_LIBRARY = re.compile(r"(tensorflow|tf_keras|keras)(\.|$)")


class KerasObject(NamedTuple):
    """`module` is "keras" where the file does not tell."""

    name: str
    config: Json
    module: str = "keras"

    @property
    def kind(self) -> str:
        """One spelling for `mean_squared_error` and `MeanSquaredError`. It is empty for a user's own."""
        name = self.name.removeprefix("Custom>")  # as tf.keras registers its own optimizers
        return name.lower().replace("_", "") if _LIBRARY.match(self.module) else ""

    def require_known(self, keys: str | None) -> None:
        """`keys` is None if the kind itself is not known."""
        if keys is None:
            raise UnsupportedError("It is your own, or one that is not supported.")
        require_known(self.config, ("name", *keys.split()))


def keras_object(given: Any) -> KerasObject:
    """From any of the forms that Keras has written."""
    if not isinstance(given, dict):
        return KerasObject(str(given), {})
    config, module = given.get("config", given), str(given.get("module", "keras"))
    if isinstance(config, str):
        return KerasObject(config, {}, module)
    return KerasObject(str(given.get("class_name") or get(config, "name", str, "")), decoded(config), module)
