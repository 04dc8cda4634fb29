"""What can be asked of any fit. Nothing here knows which model it is handed.

The four folders have `covariances`, tests of `hypotheses`, `effects` such as slopes and means, and
`diagnostics`. What they share is beside them: `residuals` and leverages, `estimability`, and the
notes of `annotated` tables. The other files each answer one question, as `prediction` does.
"""
