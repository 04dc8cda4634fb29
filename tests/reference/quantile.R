# Bofinger's bandwidth, and standard errors that allow for unequal spread, from quantreg.
suppressMessages({library(quantreg); library(jsonlite)})
data(engel)
levels <- c(0.25, 0.5, 0.9)
errors <- function(q) unname(summary(rq(foodexp ~ income, q, engel), se = "nid")$coefficients[, 2])
write_json(
  list(q = levels, bofinger = bandwidth.rq(levels, nrow(engel), hs = FALSE), nid = lapply(levels, errors)),
  "quantile.json", digits = NA
)
