"""Print each check as it is made, and remember whether any failed."""


class Checks:
    def __init__(self):
        self.failed = 0

    def heading(self, text):
        print(f"\n{text}", flush=True)

    def expect(self, holds, claim, seen=""):
        self.failed += not holds
        print(f"  {'ok  ' if holds else 'FAIL'}  {claim}{f': {seen}' if seen != '' else ''}", flush=True)
