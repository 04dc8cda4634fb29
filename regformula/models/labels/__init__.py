"""Models for a response of labels: `ordinal` if they have an order, and `multinomial` if not.

Each gives a row's log-likelihood with its derivatives, and `regformula.core.maximum` maximises the
sum by Newton's method. `shared` has what both need.
"""
