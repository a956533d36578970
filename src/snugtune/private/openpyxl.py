"""openpyxl's private names."""

from typing import IO, Any


def open_sheet_xml(sheet: Any) -> IO[bytes]:
    """Open the XML of a sheet in a read-only workbook."""
    return sheet._get_source()
