"""Recurrent layers, their wrappers, attention, masks and truncated BPTT."""

from conformance.expressions import java, layer
from tests.conformance.cases.case import FLAT, SEQUENCE, dense, output, rnn, rnn_output, stack
from tests.conformance.cases.feed_forward import CRASH
from tests.conformance.cases.spatial import global_pool, on_sequences

_CELLS = {
    "simple_rnn": "SimpleRnn",
    "lstm": "LSTM",
    "graves_lstm": "GravesLSTM",
    "graves_bidirectional": "GravesBidirectionalLSTM",
}
BETA7 = "1.0.0-beta7"
_ONE_WAY = {name: kind for name, kind in _CELLS.items() if name != "graves_bidirectional"}


def masked(case):
    return case.having(mask="steps", label_mask="steps")


def truncated(length):
    return {"backpropType": "TruncatedBPTT", "tBPTTLength": length}


def embedded(*layers, **settings):
    first = layer("EmbeddingSequenceLayer", nIn=5, nOut=3, inputLength=6, **settings)
    return stack((1, 6), first, *layers, input_type=None).having(indices=5)


def attention(kind="SelfAttentionLayer", **settings):
    return layer(kind, **{"nIn": 2, "nOut": 4, "nHeads": 2, "headSize": 3, "projectInput": True} | settings)


RECURRENT = {
    **{name: on_sequences(rnn(3, kind)) for name, kind in _CELLS.items()},
    **{f"{name}_masks": masked(on_sequences(rnn(2, kind))) for name, kind in _CELLS.items()},
    **{
        f"{name}_nwc": on_sequences(rnn(2, kind, dataFormat="NWC"), channels_last=True) for name, kind in _CELLS.items()
    },
    "simple_rnn_nwc_masks": masked(on_sequences(rnn(dataFormat="NWC"), channels_last=True)),
    "lstm_other_activations": on_sequences(
        rnn(2, "LSTM", activation="SOFTSIGN", gateActivationFunction=java.ActivationSoftSign())
    ),
    "lstm_feature_mask_only": on_sequences(rnn(2, "LSTM")).having(mask="steps"),
    "simple_rnn_layer_norm": stack(
        SEQUENCE, rnn(), rnn(3, hasLayerNorm=True), rnn_output(), input_type=java.InputType.recurrent(2)
    ).having(release="1.0.0-beta4"),
    **{
        f"bidirectional_{mode.lower()}": on_sequences(java.Bidirectional(mode, rnn()))
        for mode in ["CONCAT", "ADD", "MUL", "AVERAGE"]
    },
    **{
        f"bidirectional_{name}_masks": masked(on_sequences(java.Bidirectional(rnn(2, kind))))
        for name, kind in _ONE_WAY.items()
    },
    "bidirectional_nwc": on_sequences(java.Bidirectional(rnn(dataFormat="NWC")), channels_last=True),
    "bidirectional_last_step": on_sequences(
        java.Bidirectional(
            java.LastTimeStep(rnn(weightInit="XAVIER", activation="TANH", updater=java.Adam(0.01), biasInit=0.0))
        ),
        head=output(),
    ).having(untrainable=CRASH),
    "last_step": on_sequences(java.LastTimeStep(rnn()), head=output()),
    "last_step_nwc": on_sequences(java.LastTimeStep(rnn(dataFormat="NWC")), head=output(), channels_last=True),
    "last_step_of_bidirectional": on_sequences(java.LastTimeStep(java.Bidirectional(rnn())), head=output()).having(
        mask="steps"
    ),
    **{
        f"last_step_{name}_mask": on_sequences(java.LastTimeStep(rnn(2, kind)), head=output()).having(mask="steps")
        for name, kind in _ONE_WAY.items()
    },
    **{
        f"mask_zero_{name}": stack(SEQUENCE, java.MaskZeroLayer(rnn(2, kind), 0.0), rnn_output()).having(
            mask="zero_steps"
        )
        for name, kind in _ONE_WAY.items()
    },
    **{
        f"last_step_{name}_padding": on_sequences(java.LastTimeStep(rnn(2, kind)), head=output()).having(mask="padding")
        for name, kind in _CELLS.items()
    },
    "last_step_of_bidirectional_lstm": on_sequences(
        java.LastTimeStep(java.Bidirectional(rnn(2, "LSTM"))), head=output()
    ).having(mask="padding"),
    "last_step_of_mask_zero": stack(SEQUENCE, java.LastTimeStep(java.MaskZeroLayer(rnn(), 0.0)), output()).having(
        mask="zero_steps"
    ),
    "graves_bidirectional_padding": on_sequences(rnn(2, "GravesBidirectionalLSTM")).having(
        mask="padding", label_mask="padding"
    ),
    "mask_layer": on_sequences(rnn(2, "LSTM"), java.MaskLayer()).having(mask="steps"),
    "time_distributed": on_sequences(java.TimeDistributed(dense(), "NCW")),
    "time_distributed_masks": masked(on_sequences(java.TimeDistributed(dense(), "NCW"))),
    "time_distributed_nwc": on_sequences(java.TimeDistributed(dense(), "NWC"), channels_last=True),
    "repeat_vector": stack(FLAT, dense(), layer("RepeatVector", 4), rnn(), rnn_output()),
    "embedding_sequence": embedded(rnn_output(nIn=3, dataFormat="NCW")),
    "embedding_sequence_2d_input": embedded(rnn_output(nIn=3, dataFormat="NCW")).having(shapes=((6,),)),
    "embedding_sequence_mask": embedded(global_pool("AVG"), output(nIn=3), hasBias=True, activation="SIGMOID").having(
        mask="steps"
    ),
    "embedding_sequence_nwc": embedded(
        java.LastTimeStep(rnn(nIn=3, dataFormat="NWC")), output(nIn=2), outputDataFormat="NWC"
    ).having(shapes=((6,),)),
    "rnn_output_label_mask": on_sequences().having(label_mask="steps"),
    "rnn_output_output_mask": on_sequences(head=rnn_output(activation="SIGMOID", lossFunction=java.LossMSE())).having(
        label_mask="outputs"
    ),
    "rnn_output_sparse": on_sequences(head=rnn_output(3, lossFunction=java.LossSparseMCXENT())).having(
        labels="classes"
    ),
    "rnn_loss": on_sequences(head=layer("RnnLossLayer", java.LossMCXENT(), activation="SOFTMAX")),
    "rnn_loss_feature_mask": on_sequences(head=layer("RnnLossLayer", java.LossMSE(), activation="SIGMOID")).having(
        mask="steps"
    ),
    "rnn_loss_nwc": on_sequences(
        head=layer("RnnLossLayer", java.LossMCXENT(), activation="SOFTMAX", dataFormat="NWC"), channels_last=True
    ).having(untrainable=CRASH),
    "tbptt_one_segment": stack(SEQUENCE, rnn(2, "LSTM"), rnn_output(), after=truncated(6)),
    **{
        f"tbptt_frozen_{name}": masked(
            stack(SEQUENCE, rnn(2, kind, updater=java.Sgd(0.0)), rnn_output(), after=truncated(4))
        )
        for name, kind in _ONE_WAY.items()
    },
    "tbptt": stack(SEQUENCE, rnn(2, "LSTM"), rnn_output(), after=truncated(4)),
}

_ATTENTION = {
    "self": on_sequences(attention()),
    "self_masks": masked(on_sequences(attention())),
    "self_unprojected": on_sequences(layer("SelfAttentionLayer", nIn=2, nOut=2, nHeads=1, projectInput=False)),
    "self_regularized": stack(
        SEQUENCE, attention(), rnn_output(), l2=0.1, gradientNormalization="RenormalizeL2PerLayer"
    ),
    "learned": on_sequences(attention("LearnedSelfAttentionLayer", nQueries=3)),
    "learned_mask": on_sequences(attention("LearnedSelfAttentionLayer", nQueries=3)).having(mask="steps"),
    "learned_unprojected": on_sequences(
        layer("LearnedSelfAttentionLayer", nIn=2, nOut=2, nHeads=1, nQueries=3, projectInput=False)
    ),
    "recurrent": on_sequences(attention("RecurrentAttentionLayer", headSize=2)),
    "recurrent_masks": masked(on_sequences(attention("RecurrentAttentionLayer", headSize=2))),
    "recurrent_unprojected": on_sequences(
        layer("RecurrentAttentionLayer", nIn=2, nOut=2, nHeads=1, projectInput=False)
    ),
}
# The reference release doubles every gradient that passes an attention layer, and cannot run the learned kind.
ATTENTION = {
    **{f"{name}_beta7": case.having(release=BETA7) for name, case in _ATTENTION.items()},
    **{name: case for name, case in _ATTENTION.items() if "learned" not in name},
}
