# Times lme4 on one case of mixed.py, and prints the seconds, an estimate and its error as JSON.
suppressPackageStartupMessages({library(jsonlite); library(lme4)})
job <- fromJSON(commandArgs(TRUE)[1])
d <- as.data.frame(sapply(job$columns, simplify = FALSE, function(name) {
  x <- readBin(file.path(job$folder, name), "double", job$rows)
  if (name %in% job$groups) factor(as.integer(x)) else x
}))
f <- as.formula(job$formula)
seconds <- c()
while (sum(seconds) < 1 || (length(seconds) < 3 && sum(seconds) < 4)) {
  start <- Sys.time()
  fit <- if (job$is_logit) glmer(f, d, binomial) else lmer(f, d)
  error <- sqrt(diag(as.matrix(vcov(fit))))
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
}
typical <- median(if (length(seconds) > 1) seconds[-1] else seconds)
cat(toJSON(c(typical, fixef(fit)[[job$place]], error[[job$place]]), digits = NA))
