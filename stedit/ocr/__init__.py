"""Text recognizers: PP-OCR and Tesseract."""

from stedit.library_settings import configure_libraries

configure_libraries()
