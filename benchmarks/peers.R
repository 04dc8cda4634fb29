# Times R's own functions and fixest on one case of cases.py, and prints the results as JSON.
suppressPackageStartupMessages({library(jsonlite); library(fixest)})
job <- fromJSON(commandArgs(TRUE)[1])
setFixest_nthreads(parallel::detectCores())
setFixest_notes(FALSE)
d <- as.data.frame(Map(function(name, kind) {
  x <- readBin(file.path(job$folder, name), "double", job$rows)
  if (kind == "number") return(if (startsWith(name, "f") || name == "cl") as.integer(x) else x)
  labels <- sprintf("level%04d", 0:max(x))[x + 1]
  if (kind == "factor") factor(labels) else labels
}, names(job$kinds), job$kinds))
f <- as.formula(job$formula)
w <- d[["w"]]
family <- switch(job$model, logit = binomial(), poisson = poisson())
vcov <- if (job$cov == "cluster") ~cl else "iid"
calls <- list(
  R = function() coef(summary(if (is.null(family)) lm(f, d, weights = w) else glm(f, family, d))),
  fixest = function() coeftable(if (is.null(family)) feols(f, d, vcov, weights = w) else feglm(f, d, family, vcov)))
timed <- function(call) {
  seconds <- c()
  while (length(seconds) < 1000 && (sum(seconds) < 1 || (length(seconds) < 4 && sum(seconds) < 4))) {
    start <- Sys.time()
    table <- call()
    seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
  }
  c(median(if (length(seconds) > 1) seconds[-1] else seconds), table["x1", 1], table["x1", 2])
}
cat(toJSON(lapply(calls[job$peers], timed), digits = NA))
