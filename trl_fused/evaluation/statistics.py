"""What scored rows say of a model, with 95% intervals in which the rows of one prompt don't count as independent."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np

from trl_fused.evaluation.scores import Figures, answer_scores, column, token_means

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Summary:
    """A figure is None where it needs a reference, or both classes of labelled rows, and has not got that."""

    rows: int
    prompts: int
    chosen_shift: float | None
    rejected_shift: float | None
    accuracy: Estimate | None = None
    longer_accuracy: float | None = None
    token_accuracy: float | None = None
    ref_token_accuracy: float | None = None
    margin: Estimate | None = None


@dataclass(frozen=True)
class Answers:
    """The chosen or desirable answers of some rows, or the rejected or undesirable ones. [N] each."""

    rows: np.ndarray
    prompts: np.ndarray  # equal numbers for equal prompts
    scores: np.ndarray
    tokens: np.ndarray
    token_logps: np.ndarray
    ref_token_logps: np.ndarray | None

    def among(self, rows: np.ndarray) -> "Answers":
        kept = np.isin(self.rows, rows)
        return replace(self, **{name: values[kept] for name, values in vars(self).items() if values is not None})


@dataclass(frozen=True)
class Outcome:
    """Scored rows. A pair's answers are compared with each other, and a labelled row with all of the other class."""

    chosen: Answers
    rejected: Answers
    paired: bool

    @classmethod
    def of(cls, figures: Figures, rows: np.ndarray, prompts: np.ndarray, labels: np.ndarray | None) -> Self:
        def answers(side: str | None) -> Answers:
            before = token_means(figures, "ref_logps", side) if column("ref_logps", side) in figures else None
            tokens, now = figures[column("tokens", side)], token_means(figures, "logps", side)
            return Answers(rows, prompts, answer_scores(figures, side), tokens, now, before)

        if labels is None:
            return cls(answers("chosen"), answers("rejected"), paired=True)
        return cls(answers(None).among(rows[labels]), answers(None).among(rows[~labels]), paired=False)

    @property
    def has_reference(self) -> bool:
        return self.chosen.ref_token_logps is not None

    def among(self, rows: np.ndarray) -> "Outcome":
        return Outcome(self.chosen.among(rows), self.rejected.among(rows), self.paired)

    def summary(self) -> Summary:
        good, bad = self.chosen, self.rejected
        up, down = (
            float(side.scores.mean()) if self.has_reference and len(side.rows) else None for side in (good, bad)
        )
        summary = Summary(len(np.union1d(good.rows, bad.rows)), len(np.union1d(good.prompts, bad.prompts)), up, down)
        if not len(good.rows) or not len(bad.rows):
            return summary
        margin, error = float(good.scores.mean() - bad.scores.mean()), self._standard_error(good.scores, -bad.scores)
        bounds = (None, None) if error is None else (margin - _Z * error, margin + _Z * error)
        return replace(
            summary,
            accuracy=self._accuracy(),
            longer_accuracy=self._share_right("tokens"),
            token_accuracy=self._share_right("token_logps"),
            ref_token_accuracy=self._share_right("ref_token_logps"),
            margin=Estimate(margin, *bounds),
        )

    def most_wrong(self, count: int) -> list[int]:
        """The numbers of rows that lose more than half of their comparisons, worst first."""
        good, bad = self.chosen, self.rejected
        if self.paired:
            rows, credits, scores = good.rows, self._credits(good.scores, bad.scores)[0], good.scores - bad.scores
            order = np.argsort(scores, kind="stable")
        elif len(good.rows) and len(bad.rows):
            rows, scores = np.r_[good.rows, bad.rows], np.r_[good.scores, -bad.scores]
            credits = np.concatenate(self._credits(good.scores, bad.scores))
            order = np.lexsort((scores, credits))
        else:
            return []
        return rows[order][credits[order] < 0.5][:count].tolist()

    def _credits(self, good: np.ndarray, bad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each answer of either side, the share of its comparisons that come out right. A tie counts half."""
        if self.paired:
            right = (np.sign(good - bad) + 1) / 2
            return right, right
        return _share_below(good, bad), 1 - _share_below(bad, good)

    def _share_right(self, name: str) -> float | None:
        good, bad = getattr(self.chosen, name), getattr(self.rejected, name)
        return None if good is None else float(self._credits(good, bad)[0].mean())

    def _accuracy(self) -> Estimate:
        """Wilson's interval, for the number of independent trials that would vary as much."""
        good, bad = self._credits(self.chosen.scores, self.rejected.scores)
        share = float(good.mean())
        error = self._standard_error(good, np.zeros_like(bad) if self.paired else bad)
        # For labelled rows, the number that gives the variance of the Mann-Whitney statistic at chance.
        most = len(good) if self.paired else 3 * len(good) * len(bad) / (len(good) + len(bad) + 1)
        fewest = min(len(np.unique(side.prompts)) for side in (self.chosen, self.rejected))
        trials = min(most, share * (1 - share) / error**2) if error else fewest
        spread = _Z**2 / trials
        centre, radius = share + spread / 2, math.sqrt(spread * share * (1 - share) + spread**2 / 4)
        return Estimate(share, max(0, (centre - radius) / (1 + spread)), min(1, (centre + radius) / (1 + spread)))

    def _standard_error(self, good: np.ndarray, bad: np.ndarray) -> float | None:
        """Of `good.mean() + bad.mean()`, with each prompt as one draw. None if there is only one prompt."""
        influence = np.concatenate([(values - values.mean()) / len(values) for values in (good, bad)])
        _, prompts = np.unique(np.r_[self.chosen.prompts, self.rejected.prompts], return_inverse=True)
        totals = np.bincount(prompts, influence)
        return math.sqrt((totals**2).sum() * len(totals) / (len(totals) - 1)) if len(totals) > 1 else None


def _share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    ordered = np.sort(others)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / (2 * len(others))
