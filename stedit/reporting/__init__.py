"""HTML reports, tables, plots and W&B logging."""

from stedit.library_settings import configure_libraries

configure_libraries()
