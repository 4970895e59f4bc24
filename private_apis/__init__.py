"""Everything that handgrad uses of its libraries' private names.

A library may change a private name in any release. So each use here says why no public way will
do, has a test in tests/private_apis/, and is guarded by an upper bound in pyproject.toml. Raise a
bound once those tests pass on the newer release.
"""
