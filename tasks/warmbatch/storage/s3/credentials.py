"""Gives boto3 credentials from files that may change while the process runs."""

import os
from pathlib import Path
from typing import Any

import boto3
import botocore.session
from botocore.credentials import CredentialProvider, Credentials

from warmbatch.secret_files import SecretFiles


def new_session() -> Any:
    """Return a boto3 session that prefers the credentials in the folder WARMBATCH_S3_CREDENTIALS."""
    session = botocore.session.get_session()
    if folder := os.environ.get("WARMBATCH_S3_CREDENTIALS"):
        session.get_component("credential_provider").providers.insert(0, _FileCredentials(Path(folder)))
    return boto3.session.Session(botocore_session=session)


class _FileCredentials(Credentials, CredentialProvider):  # type: ignore[misc]
    """boto3 reads its own variables and files only once. These are read for each request."""

    METHOD = "warmbatch-files"

    def __init__(self, folder: Path) -> None:
        self._files = SecretFiles(folder, "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", optional=("AWS_SESSION_TOKEN",))
        super().__init__(*self._files.current()[:2], method=self.METHOD)

    def load(self) -> "_FileCredentials":
        return self

    def get_frozen_credentials(self) -> Any:
        key, secret, token = self._files.current()
        return Credentials(key, secret, token or None).get_frozen_credentials()
