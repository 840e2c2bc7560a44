"""Convolution, pooling and the layers that move pixels about."""

from conformance.expressions import java, layer
from tests.conformance.cases.case import (
    IMAGE,
    SEQUENCE,
    VOLUME,
    cnn_loss,
    dense,
    output,
    pointwise,
    rnn,
    rnn_output,
    stack,
)
from tests.conformance.cases.feed_forward import CRASH

EVEN_IMAGE = (2, 4, 6)


def on_sequences(*layers, head=None, channels_last=False):
    first = rnn(dataFormat="NWC" if channels_last else "NCW")
    return stack(SEQUENCE, first, *layers, head or rnn_output(), channels_last=channels_last)


def on_images(*layers, shape=IMAGE, head=None):
    return stack(shape, pointwise(), *layers, head or cnn_loss())


def on_nhwc(*layers, shape=IMAGE):
    return stack(shape, pointwise(), *layers, output(), channels_last=True)


def on_volumes(*layers, head=None, channels_last=False):
    order = "NDHWC" if channels_last else "NCDHW"
    first = layer("Convolution3D", 1, 1, 1, nOut=2, dataFormat=order)
    head = head or layer("Cnn3DLossLayer", order, lossFunction=java.LossMSE(), activation="IDENTITY")
    return stack(VOLUME, first, *layers, head, channels_last=channels_last)


def conv1d(**settings):
    return layer("Convolution1DLayer", **{"nOut": 4, "kernelSize": 3} | settings)


def conv2d(kind="ConvolutionLayer", **settings):
    return layer(kind, **{"nOut": 3, "kernelSize": (3, 2)} | settings)


def conv3d(kind="Convolution3D", **settings):
    return layer(kind, **{"nOut": 1, "kernelSize": (3, 2, 1), "dataFormat": "NCDHW"} | settings)


def depthwise(**settings):
    return layer("DepthwiseConvolution2D", kernelSize=(3, 2), depthMultiplier=2, **settings)


def pool1d(kind, **settings):
    return layer("Subsampling1DLayer", **{"poolingType": kind, "kernelSize": 3, "stride": 2} | settings)


def pool2d(kind, **settings):
    return layer("SubsamplingLayer", **{"poolingType": kind, "kernelSize": (3, 2), "stride": (2, 1)} | settings)


def pool3d(kind, **settings):
    return layer("Subsampling3DLayer", **{"poolingType": kind, "kernelSize": (3, 2, 2), "stride": (2, 1, 2)} | settings)


def global_pool(kind, **settings):
    return layer("GlobalPoolingLayer", poolingType=kind, pnorm=3, **settings)


_WINDOWS_2D = {
    "plain": {},
    "padded": {"padding": (2, 1), "stride": (2, 1)},
    "same": {"convolutionMode": "Same", "stride": (2, 1)},
    "dilated": {"dilation": (2, 2)},
}
_GLOBAL_KINDS = ["MAX", "AVG", "SUM", "PNORM"]

CONVOLUTIONS = {
    "conv1d": on_sequences(conv1d()),
    "conv1d_padded": on_sequences(conv1d(padding=2, stride=2)),
    "conv1d_same": on_sequences(conv1d(convolutionMode="Same", stride=2)),
    "conv1d_causal": on_sequences(conv1d(convolutionMode="Causal", dilation=(2, 1))),
    "conv1d_causal_strided": on_sequences(conv1d(convolutionMode="Causal", stride=2)),
    "conv1d_without_bias": on_sequences(conv1d(hasBias=False)),
    "conv1d_nwc": on_sequences(conv1d(rnnDataFormat="NWC"), channels_last=True).having(untrainable=CRASH),
    "conv1d_mask": on_sequences(conv1d(kernelSize=2, stride=2), global_pool("AVG"), head=output()).having(mask="steps"),
    "conv1d_same_mask": on_sequences(conv1d(convolutionMode="Same")).having(mask="steps", label_mask="steps"),
    **{f"conv2d_{name}": on_images(conv2d(**window)) for name, window in _WINDOWS_2D.items()},
    "conv1d_twice_mask": on_sequences(
        conv1d(padding=1), conv1d(convolutionMode="Causal"), global_pool("MAX"), head=output()
    ).having(mask="steps"),
    "conv2d_strict": on_images(conv2d(convolutionMode="Strict", stride=(2, 2), hasBias=False)),
    "conv2d_same_wide_stride": on_images(conv2d(convolutionMode="Same", kernelSize=(1, 1), stride=(2, 2))),
    "conv2d_nhwc": on_nhwc(conv2d()),
    "conv2d_flattened": on_images(conv2d(), head=output()),
    "conv2d_flat_input": stack((40,), conv2d(), output(), input_type=java.InputType.convolutionalFlat(5, 4, 2)),
    "conv3d": on_volumes(conv3d(convolutionMode="Truncate")),
    "conv3d_padded": on_volumes(
        conv3d(convolutionMode="Truncate", padding=(1, 1, 0), stride=(2, 1, 2), dilation=(1, 2, 1))
    ),
    "conv3d_same": on_volumes(conv3d(convolutionMode="Same", stride=(2, 1, 2))),
    "conv3d_flattened": on_volumes(conv3d(convolutionMode="Same"), head=output()),
    "conv3d_ndhwc": on_volumes(conv3d(dataFormat="NDHWC"), head=output(), channels_last=True),
    **{f"deconv2d_{name}": on_images(conv2d("Deconvolution2D", **window)) for name, window in _WINDOWS_2D.items()},
    "deconv2d_nhwc": on_nhwc(conv2d("Deconvolution2D", nOut=1)),
    "deconv3d": on_volumes(conv3d("Deconvolution3D", nOut=3, stride=(1, 2, 1), convolutionMode="Truncate")),
    "deconv3d_same": on_volumes(conv3d("Deconvolution3D", stride=(2, 1, 1), convolutionMode="Same")),
    **{f"depthwise_{name}": on_images(depthwise(**window)) for name, window in _WINDOWS_2D.items()},
    "depthwise_nhwc": on_nhwc(depthwise()),
    **{
        f"separable_{name}": on_images(conv2d("SeparableConvolution2D", depthMultiplier=2, **window))
        for name, window in _WINDOWS_2D.items()
    },
    "separable_nhwc": on_nhwc(conv2d("SeparableConvolution2D", depthMultiplier=2)),
}

POOLING = {
    **{f"{kind.lower()}1d": on_sequences(pool1d(kind, pnorm=3)) for kind in ["MAX", "AVG", "PNORM"]},
    "avg1d_same": on_sequences(pool1d("AVG", convolutionMode="Same")),
    "avg1d_mask_unused": on_sequences(pool1d("AVG", kernelSize=2)).having(mask="steps"),
    "max1d_mask": on_sequences(pool1d("MAX", kernelSize=2), global_pool("AVG"), head=output()).having(mask="steps"),
    **{
        f"{kind.lower()}2d_{name}": on_images(pool2d(kind, pnorm=3, **window))
        for kind in ["MAX", "AVG", "PNORM"]
        for name, window in _WINDOWS_2D.items()
    },
    "avg2d_counting_padding": on_images(pool2d("AVG", padding=(1, 1), avgPoolIncludePadInDivisor=True)),
    "avg2d_same_counting_padding": on_images(pool2d("AVG", convolutionMode="Same", avgPoolIncludePadInDivisor=True)),
    "max2d_nhwc": on_nhwc(pool2d("MAX")),
    "max2d_ties": on_images(layer("Upsampling2D", 2), pool2d("MAX")),
    **{f"{kind.lower()}3d": on_volumes(pool3d(kind)) for kind in ["MAX", "AVG"]},
    "avg3d_padded": on_volumes(pool3d("AVG", convolutionMode="Truncate", padding=(1, 1, 0))),
    "max3d_ndhwc": on_volumes(pool3d("MAX", dataFormat="NDHWC"), channels_last=True),
    **{f"global_{kind.lower()}": on_sequences(global_pool(kind), head=output()) for kind in _GLOBAL_KINDS},
    **{
        f"global_{kind.lower()}_mask": on_sequences(global_pool(kind), head=output()).having(mask="steps")
        for kind in _GLOBAL_KINDS
    },
    **{f"global_{kind.lower()}_images": on_images(global_pool(kind), head=output()) for kind in _GLOBAL_KINDS},
    "global_avg_image_mask": on_images(global_pool("AVG"), head=output()).having(mask="columns"),
    "global_max_pooled_image_mask": on_images(pool2d("MAX"), global_pool("MAX"), head=output()).having(mask="columns"),
    "global_avg_convolved_image_mask": on_images(conv2d(), global_pool("AVG"), head=output()).having(mask="columns"),
    "global_pnorm_image_mask": on_images(global_pool("PNORM"), head=output()).having(mask="columns"),
    "global_avg_pixel_mask": on_images(global_pool("AVG"), head=output()).having(mask="pixels"),
    "global_avg_volumes": on_volumes(global_pool("AVG"), head=output()),
    "global_not_collapsed": on_images(global_pool("AVG", collapseDimensions=False)),
    "global_nhwc": on_nhwc(global_pool("AVG", poolingDimensions=(1, 2))),
    "global_nhwc_default_axes": on_nhwc(global_pool("AVG"), shape=(2, 2, 4)),
    "global_nwc": on_sequences(global_pool("MAX", poolingDimensions=1), head=output(), channels_last=True),
}

RESIZING = {
    "upsampling1d": on_sequences(layer("Upsampling1D", 2)),
    "upsampling2d": on_images(layer("Upsampling2D", size=[2, 3])),
    "upsampling2d_nhwc": on_nhwc(layer("Upsampling2D", size=[1, 2]), shape=(2, 3, 2)),
    "upsampling3d": on_volumes(layer("Upsampling3D", size=[1, 2, 3])),
    "zero_padding1d": on_sequences(layer("ZeroPadding1DLayer", 1, 2)),
    "zero_padding2d": on_images(layer("ZeroPaddingLayer", 1, 2, 0, 3)),
    "zero_padding2d_nhwc": on_nhwc(layer("ZeroPaddingLayer", 1, 2, 0, 1), shape=(2, 3, 2)),
    "zero_padding3d": on_volumes(layer("ZeroPadding3DLayer", 1, 0, 0, 2, 1, 1)),
    "cropping1d": on_sequences(layer("Cropping1D", 1, 2)),
    "cropping2d": on_images(layer("Cropping2D", 1, 2, 0, 1)),
    "cropping2d_nhwc": on_nhwc(layer("Cropping2D", 1, 2, 0, 1)),
    "cropping3d": on_volumes(layer("Cropping3D", 1, 0, 0, 1, 1, 0)),
    "space_to_depth": on_images(layer("SpaceToDepthLayer", 2), shape=EVEN_IMAGE),
    "space_to_depth_nhwc": on_nhwc(layer("SpaceToDepthLayer", 2), shape=EVEN_IMAGE),
    "space_to_batch": on_images(layer("SpaceToBatchLayer", [2, 3], [[1, 0], [0, 2]])),
    "response_norm": on_images(pointwise(5), layer("LocalResponseNormalization", 1.5, 3.0, 0.25, 0.75)),
    "response_norm_even": on_images(pointwise(5), layer("LocalResponseNormalization", 1.5, 4.0, 0.25, 0.5)),
    "response_norm_nhwc": on_nhwc(
        pointwise(4), layer("LocalResponseNormalization", 1.5, 3.0, 0.25, 0.75), shape=(2, 3, 2)
    ),
    "cnn_loss_softmax": on_images(head=layer("CnnLossLayer", java.LossMCXENT(), activation="SOFTMAX")),
    "cnn_loss_row_mask": on_images().having(label_mask="rows"),
    "cnn_loss_pixel_mask": on_images().having(label_mask="pixels"),
    "cnn_loss_feature_mask": on_images().having(mask="pixels"),
    "cnn3d_loss_voxel_mask": on_volumes().having(label_mask="pixels"),
    "cnn_loss_output_mask": on_images().having(label_mask="outputs"),
    "cnn_loss_nhwc": stack(
        IMAGE,
        pointwise(),
        layer("CnnLossLayer", java.LossMCXENT(), activation="SOFTMAX", format="NHWC"),
        channels_last=True,
    ),
    "cnn3d_loss_ndhwc": on_volumes(channels_last=True),
}


def preprocessed(shape, *layers, **by_index):
    """A chain with explicit preprocessors, given as `at_0=...`."""
    table = {int(key.removeprefix("at_")): value for key, value in by_index.items()}
    return stack(shape, *layers, after={"inputPreProcessors": table})


_TO_CNN = java.FeedForwardToCnnPreProcessor(3, 2, 2)
PREPROCESSORS = {
    "feed_forward_to_cnn": preprocessed((3,), dense(12), conv2d(), output(), at_1=_TO_CNN),
    "feed_forward_to_cnn3d": preprocessed(
        (2,), dense(12), conv3d(), output(), at_1=java.FeedForwardToCnn3DPreProcessor(3, 2, 1, 2, True)
    ),
    "rnn_to_cnn_and_back": preprocessed(
        (12, 3), conv2d(), rnn(), rnn_output(), at_0=java.RnnToCnnPreProcessor(3, 2, 2)
    ),
    "rnn_to_cnn_mask": preprocessed(
        (12, 5), conv2d(), dense(), rnn(), rnn_output(), at_0=java.RnnToCnnPreProcessor(3, 2, 2)
    ).having(label_mask="steps"),
    "dense_on_sequences": on_sequences(dense()),
    "dense_on_sequences_mask": on_sequences(dense(), rnn()).having(mask="steps", label_mask="steps"),
    "dense_on_nwc": on_sequences(dense(), head=rnn_output(dataFormat="NWC"), channels_last=True),
    "output_on_sequence_rows": on_sequences(head=output()),
    "feed_forward_to_rnn": stack((3,), dense(), rnn(), rnn_output()),
    "cnn_to_rnn": on_images(conv2d(), rnn(), head=rnn_output()),
    "permute": preprocessed(IMAGE, pointwise(), pointwise(nIn=2), cnn_loss(), at_1=java.PermutePreprocessor(1, 3, 2)),
    "reshape": preprocessed(
        (3,), dense(12), pointwise(nIn=2), cnn_loss(), at_1=java.ReshapePreprocessor([12], [2, 3, 2], False)
    ),
    "flatten_sequences": preprocessed(SEQUENCE, rnn(), output(), at_1=java.KerasFlattenRnnPreprocessor(2, 6)),
    "composable": preprocessed(
        (2, 2, 3),
        conv2d(),
        output(),
        at_0=java.ComposableInputPreProcessor(java.CnnToFeedForwardPreProcessor(2, 3, 2), _TO_CNN),
    ),
}
