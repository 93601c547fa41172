"""Mistakes in normalization, convolution, pooling and embedding."""

from math import prod

import numpy as np

from nntr.faults.base import Fault, Fit, Misreading, Site, Tampering, Variant, Variants, when
from nntr.layers import basic, normalization, spatial
from nntr.layers.base import Derivatives, Forward, Weights
from nntr.layers.normalization import Axes
from nntr.spec.base import Shape
from nntr.spec.basic import BatchNormalizationSpec, LayerNormalizationSpec
from nntr.spec.spatial import Conv1DSpec, ConvolutionSpec, Pooling2DSpec, Window
from nntr.trace.base import Array


def _normalizes(site: Site) -> bool:
    return isinstance(site.spec, BatchNormalizationSpec | LayerNormalizationSpec)


class VarianceUnbiased(Fault, normalization.Normalization, id="variance-unbiased"):
    """The normalization divides the variance by n - 1.

    Fix: Use the biased variance, which divides by n.
    Needs: a normalization over few values.
    """

    def moments(self, x: Array, over: Axes) -> tuple[Array, Array]:
        return x.mean(over, keepdims=True), x.var(over, keepdims=True, ddof=x.size > 1)


class MovingVarianceUnbiased(Tampering, id="moving-variance-unbiased"):
    """The moving variance takes the unbiased batch variance, as in PyTorch.

    Fix: Update it with the biased variance.
    Needs: batch normalization over few values.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        spec = site.spec
        return when(
            isinstance(spec, BatchNormalizationSpec) and prod(site.x) > site.x[spec.along(site.x)]
        )

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        [y, mean, variance], back = self.inner.forward(inputs, weights, mask)
        kept, count = self.spec.momentum * weights["moving_variance"], y.size // mean.size
        return [y, mean, kept + (variance - kept) * count / (count - 1)], back


class NormalizationEpsilonOutside(Fault, normalization.Normalization, id="norm-epsilon-outside"):
    """The normalization adds epsilon after the square root.

    Fix: Divide by √(variance + epsilon).
    Needs: any normalization.
    """

    def inverse_deviation(self, variance: Array) -> Array:
        return 1 / (np.sqrt(variance) + self.spec.epsilon)


class NormalizationConstant(Misreading, id="norm-constant-wrong"):
    """The normalization has another epsilon or momentum.

    Fix: Take both from the INI; Keras's momentum weighs the old value, and PyTorch's the new.
    Needs: any normalization.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for key in ("epsilon", "momentum") if _normalizes(site) else ():
            if value := getattr(site.spec, key, 0):
                yield Variant(f"{key} is {{}}", Fit(key, value, value / 10))


class NormalizationStatistics(Misreading, id="norm-statistics-wrong"):
    """Batch normalization uses the moving statistics instead of the batch's, or the reverse.

    Fix: Train on the batch's statistics; a layer frozen in Keras uses the moving ones.
    Needs: batch normalization.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if isinstance(site.spec, BatchNormalizationSpec):
            other = "moving" if site.spec.statistics == "batch" else "batch"
            yield Variant(f"it uses the {other} statistics", statistics=other)


class NormalizationGammaOmitted(Tampering, id="norm-dx-gamma-omitted", stage="backward"):
    """The normalization's dx leaves out gamma.

    Fix: Multiply dy by gamma before the mean and the variance terms are taken from it.
    Needs: a normalization whose gamma is not 1.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(_normalizes(site))

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        outputs, _ = self.inner.forward(inputs, weights, mask)
        ones = {"gamma": np.ones_like(weights["gamma"])}
        return outputs, self.inner.forward(inputs, weights | ones, mask)[1]


class NormalizationTermLost(
    Fault, normalization.Normalization, id="norm-dx-term-lost", stage="backward"
):
    """The normalization's dx treats the mean or the variance as a constant.

    Fix: Differentiate through both.
    Needs: any normalization.
    """

    constants: tuple[str, ...]

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for lost in (("mean", "variance"), ("mean",), ("variance",)):
            yield Variant(" and ".join(lost), constants=lost)

    def through_moments(self, d_standard: Array, standard: Array, over: Axes) -> Array:
        dx = super().through_moments(
            d_standard, standard * ("variance" not in self.constants), over
        )
        return dx + d_standard.mean(over, keepdims=True) * ("mean" in self.constants)


class PaddingSide(Misreading, id="padding-side"):
    """Uneven padding has its larger part on the other side.

    Fix: With `same`, the odd cell goes to the bottom or right; with `causal`, all to the left.
    Needs: uneven padding.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if isinstance(site.spec, ConvolutionSpec | Pooling2DSpec):
            (top, bottom), (left, right) = site.spec.window(site.x).padding
            sides = (
                (right, left) if isinstance(site.spec, Conv1DSpec) else (bottom, top, right, left)
            )
            if top != bottom or left != right:
                yield Variant(padding=",".join(map(str, sides)))


def _padded(site: Site) -> bool:
    return any(map(any, site.spec.window(site.x).padding))


class AverageCountsPadding(Fault, spatial.Pooling, id="average-counts-padding"):
    """Average pooling divides by the whole window, padding included.

    Fix: Divide by the number of cells that are not padding.
    Needs: average pooling with padding.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(site.spec.pooling == "average" and _padded(site))

    def average_shares(self, real: Array) -> Array:
        return real / prod(real.shape[4:])


class AverageBackwardPadding(
    Fault, spatial.Pooling, id="average-backward-padding", stage="backward"
):
    """Average pooling's backward pass takes the top and left padding for all four sides.

    Fix: Visit the same windows as the forward pass, up to the bottom and right padding.
    Needs: average pooling with more padding at the bottom or right.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        window = site.spec.window(site.x)
        return when(site.spec.pooling == "average" and any(a < b for a, b in window.padding))

    def spread(self, dy: Array, shares: Array, window: Window, shape: Shape) -> Array:
        rows, columns = (
            min(positions, max(0, (n + 2 * before - size) // stride + 1))
            for n, (before, _), size, stride, positions in zip(
                shape[2:], window.padding, window.size, window.stride, window.positions
            )
        )
        # As in nntrainer, the divisors are read in sequence from the forward pass's longer list.
        listed = np.broadcast_to(shares.max(axis=(4, 5)), dy.shape).ravel()
        visited = dy[:, :, :rows, :columns]
        divided = np.zeros_like(dy)
        divided[:, :, :rows, :columns] = visited * listed[: visited.size].reshape(visited.shape)
        return super().spread(divided, np.sign(shares), window, shape)


class PoolingTies(Fault, spatial.Pooling, id="max-pooling-ties", stage="backward"):
    """Tied maxima get the derivative by another rule.

    Fix: In a window the first maximum takes it all; tied global maxima share it equally.
    Needs: max pooling with ties.
    """

    tie_rule: str

    @classmethod
    def variants(cls, site: Site) -> Variants:
        correct = {"max": "the first", "global_max": "a share each"}.get(site.spec.pooling)
        for rule in ("all", "the last", "the first", "a share each") if correct else ():
            if rule != correct:
                yield Variant(rule, tie_rule=rule)

    def winners(self, tied: Array) -> Array:
        if self.tie_rule in ("all", "a share each"):
            return tied if self.tie_rule == "all" else tied / tied.sum(axis=(4, 5), keepdims=True)
        rank = tied.reshape(*tied.shape[:4], -1).cumsum(axis=-1)
        wanted = 1 if self.tie_rule == "the first" else rank[..., -1:]
        return tied & (rank == wanted).reshape(tied.shape)


class FilterUnflipped(Tampering, id="filter-unflipped-in-dx", stage="backward"):
    """The convolution's dx uses the filter the wrong way round.

    Fix: Send each dy back along the same filter taps that produced it.
    Needs: a filter wider than one cell.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return when(isinstance(site.spec, ConvolutionSpec))

    def forward(self, inputs: list[Array], weights: Weights, mask: Array | None) -> Forward:
        outputs, back = self.inner.forward(inputs, weights, mask)
        flipped = {"filter": weights["filter"][:, :, ::-1, ::-1]}
        _, flipped_back = self.inner.forward(inputs, weights | flipped, mask)

        def mixed(dys: list[Array]) -> Derivatives:
            return flipped_back(dys)[0], back(dys)[1]

        return outputs, mixed


class EmbeddingRepeatLost(Fault, basic.Embedding, id="embedding-repeat-lost", stage="backward"):
    """An index that occurs twice gets the derivative of its last occurrence only.

    Fix: Add to the table's row; do not assign to it.
    Needs: an embedding with a repeated index.
    """

    def scatter(self, gradient: Array, rows: Array, dy: Array) -> None:
        gradient[rows] = dy
