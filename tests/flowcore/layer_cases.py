"""The rows of the op table for `nn.functional`."""

import numpy as np

from tests.flowcore.case import TIES, Case, labels


def conv(images, weights, **options):
    return Case(lambda m, F, x, w, b: F.conv2d(x, w, b, **options), [images, weights, weights[:1]])


def pool(images, *arguments, **options):
    return Case(lambda m, F, x: F.max_pool2d(x, *arguments, **options), [images], isinstance(images, tuple))


LAYER_CASES = {
    "linear": Case(lambda m, F, x, w, b: F.linear(x, w, b), [(2, 17, 12), (7, 12), (7,)]),
    "conv": conv((9, 2, 9, 8), (5, 2, 3, 4)),
    "conv_padded": conv((17, 3, 7, 13), (4, 3, 3, 3), padding=1),
    "conv_strided": conv((2, 5, 11, 10), (18, 5, 3, 2), stride=(2, 3), padding=(2, 1)),
    "conv_dilated": conv((3, 2, 12, 9), (3, 2, 3, 3), dilation=2, padding=1),
    "conv_grouped": conv((2, 6, 6, 5), (9, 2, 3, 3), groups=3),
    "conv_depthwise": conv((1, 20, 6, 7), (20, 1, 3, 3), groups=20, padding=1),
    "conv_1x1": conv((1, 19, 5, 5), (33, 19, 1, 1)),
    "conv_one_image": conv((3, 6, 6), (2, 3, 6, 6)),
    "conv_large_batch": conv((67, 2, 24, 24), (3, 2, 3, 3)),
    "pool": pool((9, 3, 7, 8), 2),
    "pool_overlapping": pool((2, 3, 9, 10), 3, stride=2, padding=1),
    "pool_dilated": pool((2, 9, 9), (2, 3), stride=(3, 1), dilation=2),
    "pool_wide": pool((2, 2, 10, 11), 5),
    "pool_of_ties": pool(TIES[None, None], 2),
    "softmax": Case(lambda m, F, x: (F.softmax(x, 0), F.log_softmax(x * 30, -1)), [(6, 23)]),
    "cross_entropy": Case(lambda m, F, x, y: F.cross_entropy(x, y), [(5, 10), labels(3, 0, -100, 9, 3)]),
    "cross_entropy_per_pixel": Case(
        lambda m, F, x, y: F.cross_entropy(x, y, reduction="none", ignore_index=1),
        [(2, 20, 2), labels([1, 19], [0, 4])],
    ),
    "cross_entropy_mean_over_pixels": Case(
        lambda m, F, x, y: F.cross_entropy(x, y), [(4, 4, 5, 5), np.arange(100).reshape(4, 5, 5) % 7 % 4]
    ),
    "nll": Case(lambda m, F, x, y: F.nll_loss(x, y, reduction="sum"), [(3, 4), labels(3, 0, 1)]),
    "mse": Case(lambda m, F, a, b: F.mse_loss(a, b), [(7, 3), (7, 3)]),
}
