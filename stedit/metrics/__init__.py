"""Image-quality and style metrics of an edit, and their confidence intervals."""

from stedit.library_settings import configure_libraries

configure_libraries()
