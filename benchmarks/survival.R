# Times R on one case of survival.py, and prints the seconds, and x1's estimate and error, as JSON.
job <- jsonlite::fromJSON(commandArgs(TRUE)[1])
package <- switch(job$model, tobit = "AER", quantreg = "quantreg", rlm = "MASS", "survival")
suppressPackageStartupMessages(library(package, character.only = TRUE))
d <- as.data.frame(sapply(list.files(job$folder), function(name) {
  readBin(file.path(job$folder, name), "double", job$rows)
}, simplify = FALSE))
f <- as.formula(job$formula)
with_errors <- function(fit) c(coef(fit)["x1"], sqrt(vcov(fit)["x1", "x1"]))
call <- switch(job$model,
  tobit = function() with_errors(tobit(f, data = d)),
  survreg = function() with_errors(survreg(f, d)),
  coxph = function() with_errors(coxph(f, d)),
  rlm = function() with_errors(rlm(f, d)),
  # Preprocessing is for large data. The kernel errors are the quickest that quantreg has there.
  quantreg = function() {
    fit <- rq(f, data = d, method = if (job$rows > 5000) "pfn" else "br")
    coef(summary(fit, se = "ker"))["x1", 1:2]
  })
seconds <- c()
while (length(seconds) < 4 || sum(seconds) < 0.5) {
  start <- Sys.time()
  answer <- suppressWarnings(call())
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
}
cat(jsonlite::toJSON(unname(c(median(seconds[-1]), answer)), digits = NA))
