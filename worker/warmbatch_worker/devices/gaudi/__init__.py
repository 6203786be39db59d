"""An Intel Gaudi card. Only `environment` may be imported before its variables are set, as the others load torch."""
