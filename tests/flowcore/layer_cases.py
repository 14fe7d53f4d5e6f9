"""The rows of the op table for `nn.functional`."""

import numpy as np

from tests.flowcore.case import SPECIAL, TIES, Case, labels


def conv(images, weights, **options):
    return Case(lambda m, F, x, w, b: F.conv2d(x, w, b, **options), [images, weights, weights[:1]])


def pool(images, *arguments, **options):
    return Case(lambda m, F, x: F.max_pool2d(x, *arguments, **options), [images], isinstance(images, tuple))


def batch_norm(shape, training):
    def function(m, F, x, w, b):
        mean, variance = (m.arange(shape[1], device=x.device).to(x.dtype) / 9 + start for start in (-0.5, 0.5))
        output = F.batch_norm(x * 2 + 3, mean, variance, w, b, training, 0.25)
        # Finite differences cannot tell that the running statistics have no gradient.
        return output if len(shape) == 4 else (output, mean, variance)

    return Case(function, [shape, shape[1:2], shape[1:2]], smooth=len(shape) == 4)


def activations(m, F, x):
    plain = (F.leaky_relu, F.relu6, F.elu, F.silu, F.gelu, F.hardswish, F.hardsigmoid, F.softplus, F.logsigmoid)
    return [*[function(x) for function in plain], F.gelu(x, approximate="tanh")]


def weighted_labels(m, F, x, y):
    options = {"weight": m.arange(1, 7, device=x.device).to(x.dtype), "ignore_index": 2}
    return [F.cross_entropy(x, y, label_smoothing=0.2, reduction=kind, **options) for kind in ("mean", "none")]


def soft_targets(m, F, x, y):
    weight = m.arange(1, 7, device=x.device).to(x.dtype)
    return F.cross_entropy(x, y.softmax(1)), F.cross_entropy(x, y.softmax(1), weight, label_smoothing=0.1)


def binary_losses(m, F, x, y):
    weight, truth = m.arange(1, 8, device=x.device).to(x.dtype), y.sigmoid()
    return (
        F.binary_cross_entropy(x.sigmoid(), truth, weight),
        F.binary_cross_entropy_with_logits(x * 9, truth, weight, reduction="none", pos_weight=weight / 2),
    )


LAYER_CASES = {
    "linear_of_a_vector": Case(lambda m, F, x, w, b: F.linear(x, w, b), [(12,), (7, 12), (7,)]),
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
    "conv_same": conv((2, 3, 6, 7), (4, 3, 3, 4), padding="same", dilation=(1, 2)),
    "conv_transposed": Case(
        lambda m, F, x, w, b: (
            F.conv_transpose2d(x, w, b, 2, 1),
            F.conv_transpose2d(x, w, None, (3, 1), 2, (2, 0), 2, 2),
        ),
        [(3, 6, 5, 4), (6, 5, 4, 3), (5,)],
    ),
    "conv_transposed_wide": Case(
        lambda m, F, x, w: F.conv_transpose2d(x, w, padding=1), [(2, 32, 8, 8), (32, 32, 3, 3)]
    ),
    "embedding": Case(
        lambda m, F, i, w: (F.embedding(i, w), F.embedding(i[0], w)), [labels([4, 0, 4], [1, 4, 2]), (5, 19)]
    ),
    "embedding_padded": Case(lambda m, F, i, w: F.embedding(i, w, -1), [labels(4, 0, 4, 1), (5, 3)], False),
    "nearest": Case(
        lambda m, F, x: (F.interpolate(x, scale_factor=(2, 3)), F.interpolate(x, (11, 4)), F.interpolate(x, None, 1.7)),
        [(2, 3, 5, 6)],
    ),
    "bilinear": Case(
        lambda m, F, x: [
            F.interpolate(x, *size, mode="bilinear", align_corners=aligned)
            for size, aligned in [([None, 2], False), ([(3, 13)], False), ([(9, 1)], True), ([None, 0.7], None)]
        ],
        [(2, 3, 5, 6)],
    ),
    "pool": pool((9, 3, 7, 8), 2),
    "pool_overlapping": pool((2, 3, 9, 10), 3, stride=2, padding=1),
    "pool_dilated": pool((2, 9, 9), (2, 3), stride=(3, 1), dilation=2),
    "pool_wide": pool((2, 2, 10, 11), 5),
    "pool_of_ties": pool(TIES[None, None], 2),
    "pool_ceil": pool((2, 3, 8, 5), 3, 2, ceil_mode=True),
    "average_pool": Case(
        lambda m, F, x: (F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 5, 1, 2)),
        [(2, 3, 8, 7)],
    ),
    "adaptive_pool": Case(
        lambda m, F, x: (F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 9)), F.adaptive_max_pool2d(x, 2)),
        [(2, 9, 7, 6)],
    ),
    "pad": Case(
        lambda m, F, x: [
            F.pad(x, (1, -2, 0, 3, 1, 0), value=2.5),
            *[F.pad(x, (3, 0, 1, 2), mode) for mode in ("reflect", "replicate", "circular")],
        ],
        [(2, 4, 5)],
    ),
    "batch_norm": batch_norm((5, 19, 3, 4), True),
    "batch_norm_of_rows": batch_norm((21, 3), True),
    "batch_norm_in_evaluation": batch_norm((2, 3, 5, 4), False),
    "layer_norm": Case(lambda m, F, x, w, b: F.layer_norm(x, (3, 7), w, b), [(5, 3, 7), (3, 7), (3, 7)]),
    "bare_norms": Case(
        lambda m, F, x: (F.relu(F.group_norm(x, 2), True), F.relu(F.layer_norm(x, (12,)), True)), [(5, 12)], False
    ),
    "group_norm": Case(lambda m, F, x, w, b: (F.group_norm(x, 2, w, b), F.normalize(x)), [(3, 6, 5, 2), (6,), (6,)]),
    "activations": Case(lambda m, F, x: activations(m, F, x * 4), [(37,)]),
    "activations_at_kinks_and_far_out": Case(activations, [np.array([0.0, 6, 3, -3, 95, -110])], False),
    "activations_of_special_values": Case(
        lambda m, F, x: [f(x.detach()) for f in (F.leaky_relu, F.relu6, F.elu, F.softplus, F.logsigmoid)],
        [SPECIAL[[0, 2, 7, 8, 9]]],
        False,
    ),
    "activations_in_place": Case(
        lambda m, F, x: [f(x * 4, inplace=True) for f in (F.relu, F.relu6, F.leaky_relu, F.silu)], [(3, 11)]
    ),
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
    "cross_entropy_weighted": Case(weighted_labels, [(3, 6, 2), labels([5, 2], [0, 0], [2, 3])]),
    "cross_entropy_of_soft_targets": Case(soft_targets, [(3, 6, 2), (3, 6, 2)]),
    "distances": Case(
        lambda m, F, a, b: (F.mse_loss(a, b), F.l1_loss(a, b), F.smooth_l1_loss(a, b, reduction="none", beta=0.7)),
        [(7, 3), (7, 3)],
    ),
    "binary_losses": Case(binary_losses, [(3, 7), (3, 7)]),
    "binary_losses_at_the_ends": Case(
        lambda m, F, x, y: [
            loss(x, y.to(x.dtype), reduction="none")
            for loss in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
        ],
        [np.array([0.0, 0, 1, 1]), labels(0, 1, 0, 1)],
        False,
    ),
}
