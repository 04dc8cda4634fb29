# Makes details.json, for the degrees of freedom, tails and factors that one slip would change:
#   Rscript tests/reference/details.R tests/reference/details.json
suppressPackageStartupMessages({library(MASS); library(emmeans); library(jsonlite)})
tight <- glm.control(1e-14, 200)
out <- list()

weighted <- lm(mpg ~ wt, mtcars, weights = carb)
new <- data.frame(wt = c(2, 4))
out$observation <- unname(predict(weighted, new, interval = "prediction", weights = c(0.5, 4))[, -1])

# Hosmer and Lemeshow's (1980) deciles of risk, on 8 degrees of freedom.
logit <- glm(low ~ age + lwt, binomial, birthwt, control = tight)
p <- fitted(logit)
decile <- cut(p, quantile(p, 0:10 / 10), include.lowest = TRUE)
observed <- rowsum(cbind(logit$y, 1 - logit$y), decile)
expected <- rowsum(cbind(p, 1 - p), decile)
chi2 <- sum((observed - expected)^2 / expected)
out$hosmer_lemeshow <- c(chi2, 8, pchisq(chi2, 8, lower.tail = FALSE))
out$odds_ratio_errors <- sapply(c("age", "lwt"), function(name)
  car::deltaMethod(logit, sprintf("exp(%s)", name))$SE, USE.NAMES = FALSE)

counts <- glm(ftv ~ age, poisson, birthwt, control = tight)
chi2 <- sum(residuals(counts, "pearson")^2)
df <- df.residual(counts)
out$overdispersion <- c(chi2 / df, df, pchisq(chi2, df, lower.tail = FALSE))

fits <- lapply(c(Days ~ Sex, Days ~ Sex + Age), glm.nb, quine, control = glm.control(1e-12, 200))
out$negative_binomial <- unlist(do.call(anova, fits)[2, c("LR stat.", "Pr(Chi)")], use.names = FALSE)

pairs <- summary(pairs(emmeans(lm(weight ~ group, PlantGrowth), "group"), adjust = "bonferroni"), infer = TRUE)
out$bonferroni <- list(pairs$p.value, pairs$upper.CL - pairs$lower.CL)

write_json(out, commandArgs(TRUE)[1], digits = NA, auto_unbox = TRUE)
