"""The primary config of `lightmeter train`, kept off other apps' search paths."""
