"""Runs requests: the driver, calls to stages with retries, and admission. Imports neither Ray nor HTTP."""
