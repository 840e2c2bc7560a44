"""Fine-tunes timm's ResNet-18, pretrained on ImageNet, on a folder of photos with one subfolder per class.

It needs timm, PyTorch and Pillow, and downloads 47 MB of weights from Hugging Face once.
Run it with: python examples/fine_tune_resnet.py FOLDER
"""

import sys

import numpy as np
import timm

import flatgrad as fg


def pretrained_network(shape, n_classes):
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=n_classes)
    resnet.requires_grad_(False)  # few photos are enough to train the last block and the new head
    resnet.layer4.requires_grad_(True)
    resnet.fc.requires_grad_(True)
    net = fg.from_torch(resnet, shape, loss="mcxent", updater=fg.Adam(1e-3), seed=0)
    # Saved with the network, so that the commands scale new photos in the same way.
    net.normalizer = fg.Standardizer(*(255 * np.array(resnet.pretrained_cfg[key]) for key in ("mean", "std")))
    return net


def main(folder, size=224, epochs=5):
    photos = fg.ImageFolder(folder, shape=(3, size, size))
    training, validation = photos.split(0.2, seed=0)
    net = pretrained_network(photos.image_shape, len(photos.class_names))

    augmented = fg.Augmented(training, batch_size=16, rotate=10, scale=(1, 1.3), brightness=0.2, saturation=0.2)
    net.fit(augmented, epochs=epochs, validation_data=validation, callbacks=[fg.EarlyStopping(patience=2)])

    print(f"Accuracy on {len(validation.files)} held-out photos: {fg.evaluate(net, validation).accuracy:.1%}")
    fg.save(net, "resnet.zip", save_updater=False)
    print("For new photos, run: flatgrad predict resnet.zip FOLDER")


if __name__ == "__main__":
    main(sys.argv[1])
