# Times the peers in R of one contest, by the rule of measure.py, and prints for each its seconds,
# estimate and error as JSON. A peer whose package is missing gets an empty list.
job <- jsonlite::fromJSON(commandArgs(TRUE)[1])
d <- as.data.frame(Map(function(name, kind) {
  x <- readBin(file.path(job$folder, name), "double", job$rows)
  labels <- function() sprintf("level%04d", 0:max(x))[x + 1]
  switch(kind, double = x, integer = as.integer(x), factor = factor(labels()), character = labels())
}, names(job$kinds), job$kinds))

# For the peers' code: a coefficient and its standard error.
with_error <- function(fit, name = "x1") c(coef(fit)[[name]], sqrt(vcov(fit)[name, name]))

timed <- function(peer) {
  if (!suppressMessages(require(peer$package, character.only = TRUE, quietly = TRUE))) return(list())
  if (peer$package == "fixest") {
    setFixest_nthreads(parallel::detectCores())
    setFixest_notes(FALSE)
  }
  code <- str2lang(peer$code)
  seconds <- c()
  while (length(seconds) < 3 || sum(seconds) < job$budget) {
    start <- Sys.time()
    answer <- suppressWarnings(eval(code, globalenv()))
    last <- as.numeric(Sys.time() - start, units = "secs")
    if (last > job$slow) return(unname(c(last, answer)))
    seconds <- c(seconds, last)
  }
  unname(c(median(seconds[-1]), answer))
}
cat(jsonlite::toJSON(lapply(job$peers, timed), digits = NA))
