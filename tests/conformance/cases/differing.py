"""The cases in which we differ from DL4J on purpose, each under a phrase from that difference's description.

Their predictions are compared like any other's. test_differences.py checks the rest.
"""

WRONG_GRADIENTS = {
    "the labels add up to": ["loss/mcxent_soft_labels"],
    "ELU": ["activation/elu_alpha"],
    "precise GELU": ["activation/gelu_precise"],
    "Local response normalization": [
        "resizing/response_norm",
        "resizing/response_norm_even",
        "resizing/response_norm_nhwc",
    ],
    "through a frozen layer": ["layer/frozen_batch_norm", "layer/frozen_dropout"],
    "fractional mask": ["layer/dense_label_weights", "loss/mse_label_weights"],
    "Masked steps get no gradient": [
        "recurrent/graves_bidirectional_masks",
        "recurrent/last_step_lstm_mask",
        "recurrent/last_step_graves_lstm_mask",
        "recurrent/last_step_of_bidirectional_lstm",
        "recurrent/mask_zero_lstm",
        "recurrent/mask_zero_graves_lstm",
    ],
    "locked gamma": ["layer/batch_norm_locked_gamma_only"],
    "Attention": [
        "attention/self",
        "attention/self_masks",
        "attention/self_unprojected",
        "attention/recurrent",
        "attention/recurrent_masks",
        "attention/recurrent_unprojected",
    ],
}

_DOUBLED = "local_1d local_1d_dilated local_2d local_2d_strided local_2d_nhwc capsules capsules_biased attention_vertex"

TRAINING = WRONG_GRADIENTS | {
    "doubles it": [f"special/{name}" for name in _DOUBLED.split()],
    "After a sigmoid": ["loss/xent_clipped"],
    "Truncated BPTT": ["recurrent/tbptt"],
    "Frozen parameters": ["layer/frozen_regularized"],
    "no gradient reaches": ["layer/frozen_between_regularized"],
    "Constraints": ["constraint/max_norm", "constraint/min_max_norm", "constraint/min_max_norm_rate"],
    "Regularization and bias updaters": ["updater/bias_separable", "updater/l2_separable"],
}

SCORES = {
    "The score is the loss": [
        "layer/loss_layer_sigmoid",
        "loss/xent_softmax",
        "resizing/cnn_loss_nhwc",
        "attention/self_regularized",
        "attention/self_regularized_beta7",
    ],
    "feature mask": ["vertex/feature_mask"],
}

UNLISTED = {"the labels add up to", "fractional mask", "feature mask", "locked gamma"}
"""The differences that a loaded network does not show, so that `flatgrad inspect` cannot list them."""
