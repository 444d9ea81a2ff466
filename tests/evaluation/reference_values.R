# Prints the expected values of test_r_agreement.py. `veteran` is scikit-survival's
# load_veterans_lung_cancer(), in the same order.
library(survival)
options(digits = 10)
horizon <- 100
rows <- transform(veteran, risk = -karno / 20, high = karno < 60)
rows$survival <- 0.45 ^ exp(0.5 * (rows$risk + 3))
fit <- function(formula) coxph(formula, rows, control = coxph.control(eps = 1e-11))
show <- function(name, ...) cat(name, c(...), "\n")
show_fit <- function(name, model) show(name, coef(model)[1], sqrt(vcov(model)[1]))

show("zph", cox.zph(fit(Surv(time, status) ~ risk), transform = "rank")$table[1, 1])
show_fit("stratified", fit(Surv(time, status) ~ high + strata(celltype)))
chi_squared <- 2 * (
  fit(Surv(time, status) ~ risk:celltype + strata(celltype))$loglik[2] -
  fit(Surv(time, status) ~ risk + strata(celltype))$loglik[2])
show("interaction", chi_squared, pchisq(chi_squared, 3, lower.tail = FALSE))
show_fit("slope", fit(Surv(pmin(time, horizon), status & time <= horizon) ~ log(-log(survival))))

curve <- function(mask) summary(
  survfit(Surv(time, status) ~ 1, rows[mask, ], conf.type = "log-log"), horizon, extend = TRUE)
show("observed_to_expected", with(curve(TRUE), 1 - c(surv, upper, lower)) / mean(1 - rows$survival))
treated <- 1 - rows$survival >= 0.6
show("net_benefit", mean(treated) * with(curve(treated), 1 - surv - surv * 0.6 / 0.4))

# Every third patient's death is a competing one.
state <- factor(rows$status * (1 + (seq_len(nrow(rows)) %% 3 == 0)))
incidence <- summary(survfit(Surv(rows$time, state) ~ 1, conf.type = "log-log"), horizon)
show("incidence", with(incidence, c(pstate[2:3], lower[2], upper[2])))

model <- coxph(Surv(time, status) ~ ridge(risk, theta = 1, scale = FALSE), rows, ties = "breslow")
show_fit("ridge", model)

# With strata, as in test_strata.py.
show("strata_c", concordance(Surv(time, status) ~ risk + strata(celltype), rows, reverse = TRUE)$concordance)
show("strata_logrank", survdiff(Surv(time, status) ~ high + strata(celltype), rows)$chisq)
model <- fit(Surv(time, status) ~ risk + strata(celltype))
show_fit("strata_cox", model)
show("strata_zph", cox.zph(model, transform = "rank")$table[1, 1])
show("strata_loss", -coxph(Surv(time, status) ~ offset(risk) + strata(celltype), rows)$loglik / nrow(rows))
model <- coxph(
  Surv(time, status) ~ ridge(risk, theta = 1, scale = FALSE) + strata(celltype), rows, ties = "breslow")
show("strata_ridge", coef(model))
model <- coxph(Surv(time, status) ~ risk + strata(celltype), rows, ties = "breslow", init = 1, iter.max = 0)
show("strata_survival", summary(survfit(model, data.frame(risk = -3), ctype = 1), horizon)$surv)
curves <- summary(survfit(Surv(time, status) ~ celltype, rows), horizon)
weights <- prop.table(table(rows$celltype))
show("strata_observed", sum(weights * curves$surv), sqrt(sum((weights * curves$std.err)^2)))
