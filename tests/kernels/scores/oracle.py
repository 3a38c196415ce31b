"""The running moments and their scores in float64, from every row that was ever counted."""

import numpy as np


class Rows:
    """Each batch's rows keep a weight, which decays whenever another batch is counted."""

    def __init__(self, width):
        self.rows, self.weights = np.zeros((0, width)), np.zeros(0)

    def add(self, rows, count=None):
        if len(rows):
            self.rows = np.concatenate([self.rows, rows.reshape(len(rows), -1)])
            each = (count or len(rows)) / len(rows)
            self.weights = np.append(0.98 * self.weights, np.full(len(rows), each))

    def moments(self):
        mean = np.average(self.rows, 0, self.weights)
        return mean, np.atleast_2d(np.cov(self.rows.T, aweights=self.weights, bias=True))

    def renew_metric(self):
        mean, covariance = self.moments()
        ridge = 1e-3 * covariance.trace() / len(mean) + 1e-12 * (np.mean(mean**2) + 1e-12)
        self.metric = covariance + ridge * np.eye(len(mean))

    def distances(self, rows):
        centred = (rows - self.moments()[0]).T
        return (centred * np.linalg.solve(self.metric, centred)).mean(0)

    def deviations(self, logs):
        if not len(self.rows):
            return logs
        mean, covariance = self.moments()
        return (logs - mean[0]) / np.sqrt(covariance[0, 0] + 1 / (1 + self.weights.sum()))


def picked(rows):
    edges = np.arange(257) * len(rows) // 256
    runs = [(run, edges[run], edges[run + 1] - edges[run]) for run in range(256)]
    return rows[[start + run * 40503 % 65536 * size // 65536 for run, start, size in runs if size]]


def score(deviations):
    return np.logaddexp2(0, (deviations - 2.5) / 4 / np.log(2))


class State:
    """`samples` is a list of (tokens, d) arrays. Results are for the samples, then the tokens."""

    def __init__(self, d):
        self.streams, self.levels = [Rows(d), Rows(d)], [Rows(1) for _ in range(4)]
        self.stale = 0

    def log_distances(self, samples):
        each = [self.streams[1].distances(x) for x in samples]
        means = self.streams[0].distances(np.stack([x.mean(0) for x in samples]))
        of_samples = np.array([x.mean() for x in each]) + means / 8
        return np.log(of_samples + 1e-12), np.log(np.concatenate(each) + 1e-12)

    def add(self, samples, estimates):
        if len(self.streams[0].rows):
            for level, logs in zip(self.levels, self.log_distances(samples), strict=False):
                level.add(logs)
        for level, found in zip(self.levels[2:], estimates, strict=True):
            level.add(np.log(found[found > 0]))
        both = np.stack([x.mean(0) for x in samples]), np.concatenate(samples)
        for stream, rows in zip(self.streams, both, strict=True):
            stream.add(picked(rows), len(rows))
        self.stale += max(len(x) / y.weights.sum() for x, y in zip(both, self.streams, strict=True))
        if self.stale > 0.29:
            self.stale = 0
            for stream in self.streams:
                stream.renew_metric()

    def scores(self, samples, estimates):
        """Pairs of the total and the distance's score."""
        for index, logs in enumerate(self.log_distances(samples)):
            far = total = self.levels[index].deviations(logs)
            if len((level := self.levels[2 + index]).rows):
                total = (far + level.deviations(np.log(estimates[index])).clip(-2)) / np.sqrt(2)
            yield score(total), score(far)
