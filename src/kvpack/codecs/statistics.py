"""What the pack formats learn about a head from its keys and queries."""

from functools import cache

import torch
from torch import Tensor

from kvpack.codecs.rotation import rotation_matrix
from kvpack.codecs.rounding import factor_moment
from kvpack.methods.pages import PAGE_TOKENS, RING_TOKENS, SINK_TOKENS, pages_for

# Channels that are quiet at first may wake up later, so no channel's power counts as less than this share of the mean.
KEY_POWER_FLOOR = 2.0**-8
QUERY_POWER_FLOOR = 2.0**-14
# Later queries look elsewhere, but their channels keep their sizes: shaping adds this much of each channel's power.
CHANNEL_DAMPING = 0.3
# Updating the moment costs as much as attending to a short context, so single steps are sampled.
DECODE_SAMPLING = 4
# Up to here, float16 misses a page's mean by at most 1.
LARGEST_PLAIN_MEAN = 4096.0


def finite_or_zero(x: Tensor) -> Tensor:
    """One broken token must not spoil the statistics that its neighbours are encoded with."""
    return x.nan_to_num(0.0, 0.0, 0.0)


def page_means(rows: Tensor, positions: Tensor) -> Tensor:
    """[heads, pages, 64, width] -> [heads, pages, 1, width]. The sinks, which are outliers, do not count."""
    counted = (positions >= SINK_TOKENS)[..., None]
    return (finite_or_zero(rows) * counted).sum(2, keepdim=True) / counted.sum(1, keepdim=True)


def channel_balance(first_keys: Tensor, query_moment: Tensor, shaped: bool = True) -> Tensor:
    """The balance that a sequence's first keys [heads, tokens, width] call for. The kernels take two pages."""
    return balance_for(centred_power(first_keys), query_moment.diagonal(dim1=-2, dim2=-1), shaped)


def centred_power(keys: Tensor, first_position: int = 0) -> Tensor:
    """[heads, tokens, width] -> [heads, width]: the sum of squares that is left when each page loses its mean."""
    return page_moments(keys, first_position)[1].sum(1)


def page_moments(keys: Tensor, first_position: int) -> tuple[Tensor, Tensor]:
    """[heads, tokens, width] -> each page's mean and its sum of squares around that, as [heads, pages, width]."""
    before, end = first_position % PAGE_TOKENS, first_position + keys.shape[1]
    pages = keys.new_zeros(
        len(keys), pages_for(before + keys.shape[1]) * PAGE_TOKENS, keys.shape[2], dtype=torch.float32
    )
    pages[:, before : before + keys.shape[1]] = keys.detach()  # the only copy: a prompt's keys are large
    positions = first_position - before + torch.arange(pages.shape[1], device=keys.device)
    counted = ((positions >= max(first_position, SINK_TOKENS)) & (positions < end)).view(-1, PAGE_TOKENS, 1)
    pages = pages.unflatten(1, (-1, PAGE_TOKENS)).nan_to_num_(0.0, 0.0, 0.0).mul_(counted)
    means = pages.sum(2, keepdim=True) / counted.sum(1, keepdim=True).clamp_min(1)
    return means[:, :, 0], pages.sub_(means).mul_(counted).square_().sum(2)


def query_power(queries: Tensor, kv_heads: int) -> Tensor:
    """[heads, tokens, width] -> [kv_heads, width]: the diagonal of their moment, without the sinks."""
    return finite_or_zero(queries[:, SINK_TOKENS:]).float().square().sum(1).unflatten(0, (kv_heads, -1)).sum(1)


def balance_for(keys: Tensor, queries: Tensor, shaped: bool = True) -> Tensor:
    """From each channel's power, factors [heads, width] that even out keys / balance and queries * balance.

    Plain rounding errs least if keys and queries share the unevenness equally. Shaped rounding profits from uneven
    queries, so there they are left with most of it. Without queries, nothing is shaped and the keys alone decide.
    """
    total = queries.sum(-1, keepdim=True)
    will_shape = (total > 0) & total.isfinite() & shaped
    keys, queries = _relative_power(keys, KEY_POWER_FLOOR), _relative_power(queries, QUERY_POWER_FLOOR)
    return torch.where(will_shape, keys ** (3 / 8) / queries ** (1 / 16), (keys / queries) ** (1 / 4))


def balance_loss(key_power: Tensor, balance: Tensor, other: Tensor) -> Tensor:
    """[heads]: about how many times the squared error of scores is higher with `balance` than with `other`."""
    # The step follows the balanced keys' mean power, and shaping leaves the queries' geometric mean to meet it.
    one, two = ((key_power / each**2).mean(-1) * (2 * each.log()).mean(-1).exp() for each in (balance, other))
    return one / two


def unevenness(page: Tensor, balance: Tensor) -> float:
    """For keys [heads, 64, width], the most that `balance_loss` can be: their powers' mean over the geometric mean.

    It is infinite if the keys have a large mean.
    """
    variance, mean = torch.var_mean(finite_or_zero(page).float(), 1)
    power = variance / balance.square()
    return float(
        (power.mean(-1) / power.log().mean(-1).exp()).max().where(mean.abs().max() <= LARGEST_PLAIN_MEAN, torch.inf)
    )


def damped(query_moment: Tensor, share: float) -> Tensor:
    """Adds a share of each channel's power, for queries that keep their channels' sizes but point elsewhere."""
    return query_moment + share * _pair_means(query_moment.diagonal(dim1=-2, dim2=-1)).diag_embed()


def shaping_factors(balance: Tensor, query_moment: Tensor) -> Tensor:
    """What rounding assumes of the queries still to come, in the basis of the codes, as `factor_moment` lays it out."""
    basis = balance[..., None] * rotation_matrix(balance.shape[-1], balance.device)
    return factor_moment(basis.mT @ damped(query_moment, CHANNEL_DAMPING) @ basis)


def freeze(balance: Tensor, query_moment: Tensor) -> tuple[Tensor, Tensor]:
    """The tensors of a `FrozenStatistics`, from a measured balance [heads, width] and moment [heads, width, width]."""
    balance, query_moment = balance.float().contiguous(), query_moment.float()
    return balance, shaping_factors(balance, query_moment)


class HeadStatistics:
    """Watches one layer read some text. It keeps sums on the CPU, and no rows."""

    def __init__(self) -> None:
        self.tokens = 0
        self._key_power = self._moment = torch.zeros(())

    def add(self, queries: Tensor, keys: Tensor, first_position: int = 0) -> None:
        """A chunk of one sequence: queries [heads, tokens, width] and keys [kv_heads, tokens, width]."""
        seen = finite_or_zero(queries.detach()[:, max(SINK_TOKENS - first_position, 0) :]).float()
        grouped = seen.unflatten(0, (len(keys), -1)).flatten(1, 2)
        self.tokens += seen.shape[1]
        self._moment = self._moment + (grouped.mT @ grouped).cpu()
        self._key_power = self._key_power + centred_power(keys.detach(), first_position).cpu()

    def balance(self, query_moment: Tensor | None = None) -> Tensor:
        """[kv_heads, width], for rounding that is shaped by the queries seen, or else by `query_moment`."""
        moment = self._moment if query_moment is None else query_moment
        return balance_for(self._key_power, moment.diagonal(dim1=-2, dim2=-1))

    def query_moment(self) -> Tensor:
        """[kv_heads, width, width]: q q^T, summed over each group's heads and averaged over the tokens."""
        return self._moment / max(self.tokens, 1)


def _pair_means(power: Tensor) -> Tensor:
    return (power + power.roll(power.shape[-1] // 2, -1)) / 2  # rotary embeddings mix channels i and i + width / 2


def _relative_power(power: Tensor, floor: float) -> Tensor:
    paired = _pair_means(power)
    mean = paired.mean(-1, keepdim=True)
    return torch.where((mean > 0) & mean.isfinite(), (paired / mean).clamp_min(floor), 1)


def observed_queries(queries: Tensor, first_position: int) -> Tensor:
    """The part of a chunk's queries [..., tokens, width] that enters the moment."""
    if queries.shape[-2] == 1 and first_position >= RING_TOKENS and first_position % DECODE_SAMPLING:
        return queries[..., :0, :]
    return finite_or_zero(queries[..., max(SINK_TOKENS - first_position, 0) :, :])


def moment_size(width: int) -> int:
    """The moment is symmetric, so row i keeps only the columns up to the next multiple of 16 above i."""
    return width * (width + 16) // 2


@cache
def _kept_entries(width: int, device: torch.device) -> Tensor:
    block = torch.arange(width) // 16
    return (block[:, None] >= block).flatten().nonzero()[:, 0].to(device)


def fold_moment(moment: Tensor) -> Tensor:
    """[..., width, width] -> [..., moment_size]"""
    return moment.flatten(-2)[..., _kept_entries(moment.shape[-1], moment.device)]


def unfold_moment(folded: Tensor, width: int) -> Tensor:
    flat = folded.new_zeros(*folded.shape[:-1], width * width)
    flat[..., _kept_entries(width, folded.device)] = folded
    lower = flat.unflatten(-1, (width, width)).tril()
    return lower + lower.tril(-1).mT
