"""The tasks of a pipeline, which the ingress runs. They import no torch."""
