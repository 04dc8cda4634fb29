"""Censored regression: `tobit`, and accelerated failure times in `survreg`.

Both maximise the one location-scale `likelihood`.
"""
