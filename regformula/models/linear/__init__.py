"""The linear model: plain, partitioned and polynomial."""
