"""Every use of another library's private names, which any release may change. A file serves one library.

`tests/test_private.py` checks each name against the installed version, and that no other module uses one.
"""
