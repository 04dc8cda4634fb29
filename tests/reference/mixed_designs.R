# Random designs, most of them small and many near-singular, with the criterion that lme4 reaches.
#   Rscript mixed_designs.R                  writes the sample that the tests use
#   Rscript mixed_designs.R 300 100 FILE     writes so many linear and generalised designs
suppressMessages({library(lme4); library(jsonlite)})
given <- commandArgs(TRUE)
if (!length(given)) given <- c(22, 8, "mixed_designs.json")

effects <- c(
  "(1 | g)", "(x | g)", "(x || g)", "(0 + x | g)", "(1 | g) + (1 | h)", "(1 | g/h)",
  "(x + z | g)", "(x | g) + (1 | h)", "(0 + f | g)", "(x | g) + (z | h)", "(x | g) + (1 | g:h)"
)

design <- function(seed, family, sizes) {
  set.seed(seed)
  groups <- sample(sizes, 1)
  n <- groups * sample(4:8, 1) + 3
  g <- c(1:groups, sample(groups, n - groups, TRUE, runif(groups) + 0.2))
  d <- data.frame(
    g = g, h = sample(rep_len(1:sample(3:5, 1), n)), f = sample(rep_len(c("a", "b"), n)),
    x = round(rnorm(n, sample(c(0, 3), 1)), 2), z = round(runif(n, -1, 1), 2),
    w = if (seed %% 4) 1 else sample(4, n, TRUE)
  )
  size <- function() sample(c(0, 0.1, 0.5, 1, if (family == "gaussian") 5), 1)
  shared <- rnorm(groups)
  slope <- if (seed %% 3) rnorm(groups) else shared
  eta <- 0.3 * d$z + size() * shared[g] + size() * slope[g] * (d$x - mean(d$x)) / 2 +
    size() * rnorm(5)[d$h]
  d$y <- switch(family,
    gaussian = round(eta + rnorm(n) / sqrt(d$w), 2),
    binomial = rbinom(n, 1, plogis(eta)),
    poisson = rpois(n, exp(eta))
  )
  formula <- paste("y ~ x + z +", effects[seed %% length(effects) + 1])
  reml <- seed %% 2 == 0
  fit <- suppressMessages(suppressWarnings(
    if (family == "gaussian") lmer(as.formula(formula), d, weights = w, REML = reml)
    else glmer(as.formula(formula), d, family, weights = w, control = glmerControl(tolPwrss = 1e-12))
  ))
  list(
    seed = seed, family = family, formula = formula, reml = reml, data = as.list(d),
    criterion = -2 * as.numeric(logLik(fit))
  )
}

counts <- as.integer(given[1:2])
large <- counts[1] > 50
designs <- c(
  lapply(seq_len(counts[1]), design, "gaussian", c(3, 4, 5, 8, if (large) c(15, 40))),
  lapply(seq_len(counts[2]), function(seed) {
    design(seed, c("binomial", "poisson")[seed %% 2 + 1], c(8, 12, if (large) 30))
  })
)
write_json(designs, given[3], auto_unbox = TRUE, digits = NA)
