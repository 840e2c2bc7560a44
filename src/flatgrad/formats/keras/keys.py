"""Every key that Keras writes for a layer or its call: those that are used, have no effect, or are refused.

A key that is listed nowhere is refused too, unless it is null. Losses, optimizers and schedules list their own.
"""

import re
from collections.abc import Container, Iterable, Mapping

from flatgrad.errors import UnsupportedError
from flatgrad.formats.dl4j.schema import Json
from flatgrad.formats.keras.legacy import KERAS_1
from flatgrad.formats.keras.specs import Spec

_WINDOW = "kernel_size strides padding data_format dilation_rate activation use_bias"
_RECURRENT = (
    "units activation recurrent_activation use_bias dropout recurrent_dropout reset_after return_sequences "
    "return_state go_backwards stateful zero_output_for_mask"
)

_USED = {
    ".*": "name trainable dtype batch_shape batch_input_shape activity_regularizer",
    "Dense": "units activation use_bias lora_rank",
    "Embedding": "input_dim output_dim mask_zero lora_rank dropout",
    "Activation": "activation",
    "ReLU": "max_value negative_slope threshold",
    "LeakyReLU": "negative_slope alpha",
    "ELU": "alpha",
    "ThresholdedReLU": "theta",
    "PReLU": "shared_axes",
    "Softmax": "axis robust_masking",
    "UnitNormalization|Concatenate": "axis",
    "ActivityRegularization": "l1 l2",
    "Masking": "mask_value",
    r"\w*Dropout([123]D)?": "rate noise_shape data_format",
    "GaussianNoise": "stddev",
    "BatchNormalization": "axis momentum epsilon center scale mode virtual_batch_size",
    "(Layer|Group|RMS)Normalization": "axis epsilon center scale groups",
    "Normalization": "axis mean variance invert",
    "Rescaling": "scale offset",
    "Conv[123]D": f"filters groups lora_rank {_WINDOW}",
    "Conv[123]DTranspose": f"filters output_padding {_WINDOW}",
    "(Depthwise|Separable)Conv[12]D": f"filters depth_multiplier {_WINDOW}",
    "LocallyConnected[12]D": f"filters {_WINDOW}",
    "(Max|Average)Pooling[123]D": "pool_size strides padding data_format",
    r"Global\w+Pooling[123]D": "keepdims data_format",
    "ZeroPadding[123]D": "padding data_format",
    "Cropping[123]D": "cropping data_format",
    "UpSampling[123]D": "size interpolation data_format",
    "Resizing": "height width interpolation crop_to_aspect_ratio antialias data_format",
    "CenterCrop|RandomCrop": "height width data_format",
    "Flatten": "data_format",
    "Reshape": "target_shape",
    "Permute": "dims",
    "RepeatVector": "n",
    "Dot": "axes normalize",
    "SimpleRNN|LSTM|GRU": _RECURRENT,
    "Bidirectional": "layer backward_layer merge_mode",
    "TimeDistributed": "layer",
    "MultiHeadAttention": "num_heads key_dim value_dim dropout use_bias output_shape attention_axes use_gate "
    "sliding_window softmax_robust_masking",
    "(Additive)?Attention": "use_scale score_mode dropout causal",
    r"Random(?!Crop)\w+": "factor height_factor width_factor mode value_range fill_mode fill_value interpolation "
    "data_format",
    "ops.(sum|mean|max|min|any|all)": "axis keepdims",
    "ops.(concatenate|stack|expanddims|squeeze|softmax|logsoftmax)": "axis",
    "ops.(add|subtract|multiply|divide|maximum|minimum|power|equal|notequal|logicaland|logicalor)": "x y x1 x2",
    "ops.matmul": "b transpose_a transpose_b",
    "ops.gelu": "approximate",
    "ops.(elu|leakyrelu)": "alpha negative_slope",
    "ops.clip": "x_min x_max clip_value_min clip_value_max",
    "ops.(reshape|broadcastto)": "newshape shape",
    "ops.transpose": "axes perm",
    "ops.getitem": "key slice_spec",
}

_WITHOUT_EFFECT = {
    # How the weights began, what they or the input show anyway, and which random numbers are drawn.
    ".*": f"{KERAS_1} seed autocast weights input_dim input_length input_shape input_dtype lora_alpha "
    "bounding_box_format",
    "InputLayer": "shape batch_size sparse ragged optional input_tensor",
    "SimpleRNN|LSTM|GRU": "unroll use_cudnn implementation consume_less unit_forget_bias",
    "BatchNormalization": "synchronized fused renorm_clipping renorm_momentum",
    "Conv2DTranspose": "output_shape",
    "MultiHeadAttention": "flash_attention query_shape key_shape value_shape",
    "Resizing": "fill_mode fill_value",
}

_ONLY: dict[str, Json] = {
    ".*": {"quantization_config": None},
    "SimpleRNN|LSTM|GRU|Bidirectional": {"time_major": False, "num_constants": 0},
    "BatchNormalization": {"renorm": False, "adjustment": None},
    "LayerNormalization": {"rms_scaling": False},
    r"Conv[123]DTranspose|(Depthwise|Separable)Conv[12]D": {"groups": 1},
    "LocallyConnected[12]D": {"implementation": 1},
    "Resizing": {"pad_to_aspect_ratio": False},
    "ops.(max|min)": {"initial": None},
    "ops.(softshrink|hardshrink)": {"threshold": 0.5},
    "ops.squareplus": {"b": 4},
    "ops.transpose": {"conjugate": False},
}
"""Refused at loading with any other value."""

_ARGUMENTS = {
    ".*": "training mask",
    "SimpleRNN|LSTM|GRU|Bidirectional": "initial_state",
    "MultiHeadAttention": "value key query_mask value_mask key_mask attention_mask return_attention_scores "
    "use_causal_mask",
    "(Additive)?Attention": "return_attention_scores use_causal_mask",
}
"""Those of a call, after the first."""

_OF_A_WEIGHT = re.compile(r"(\w+_)?init(ializer)?|\w+_(regularizer|constraint)")


def _listed(table: Mapping[str, str], kind: str) -> set[str]:
    return {key for pattern, keys in table.items() if re.fullmatch(pattern, kind) for key in keys.split()}


def _only(kind: str) -> Json:
    return {key: value for pattern, keys in _ONLY.items() if re.fullmatch(pattern, kind) for key, value in keys.items()}


def unclassified(kind: str, keys: Iterable[str]) -> list[str]:
    """Those of a layer's settings that no table has."""
    known = _listed(_USED, kind) | _listed(_WITHOUT_EFFECT, kind) | _only(kind).keys()
    return [key for key in keys if key not in known and not _OF_A_WEIGHT.fullmatch(key)]


def call_arguments(kind: str) -> set[str]:
    return _listed(_ARGUMENTS, kind)


def require_known(config: Mapping[str, object], known: Container[str], noun: str = "setting") -> None:
    for key, value in config.items():
        if value is not None and key not in known:
            raise UnsupportedError(f"Its {noun} {key} is not supported.")


def check_settings(kind: str, config: Json) -> None:
    require_known({key: config[key] for key in unclassified(kind, config)}, ())
    for key, value in _only(kind).items():
        if config.get(key) not in (None, value):
            raise UnsupportedError(f"It is supported with {key}={value!r} only.")


def check_precision(spec: Spec) -> None:
    """Floats of any width are computed in the network's. Other policies change what the stored numbers mean."""
    if re.search("_from_|Quantized|DTypePolicyMap", str(spec.config.get("dtype"))):
        raise UnsupportedError("Its dtype is quantized, which is not supported. Save the model before quantize().")
