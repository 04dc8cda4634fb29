# The robust log-rank test, and tests and stepwise choice at one dispersion.
# Run from this folder: Rscript robust_tests.R
library(survival)
cox <- coxph(Surv(time, status) ~ age + sex + cluster(inst), lung)
gamma <- glm(bwt ~ age + lwt + smoke + ptl + ht + ui + ftv, Gamma("log"), MASS::birthwt,
             control = glm.control(1e-14))
jsonlite::write_json(
  list(
    robust_log_rank = as.numeric(cox$rscore),
    gamma_without_smoke = drop1(gamma, test = "LRT")["smoke", "scaled dev."],
    gamma_terms = labels(terms(step(gamma, trace = 0)))
  ),
  "robust_tests.json", digits = NA, auto_unbox = TRUE
)
