"""A mail for each alert."""

import smtplib
import ssl
from collections.abc import Sequence
from email.message import EmailMessage
from email.utils import formatdate
from urllib.parse import unquote, urlsplit

import msgspec

from tidemill.core.sink import Sink, Update
from tidemill.formats.alerts import fill
from tidemill.model.errors import TidemillError
from tidemill.model.settings import expand

TIMEOUT_S = 10


class Mail(Sink):
    takes_rows = False

    def write(self, updates: Sequence[Update]) -> None:
        if not self.options.to:  # `check` could not see the scheme, if it is in the environment
            raise TidemillError("a mail needs `to`")
        parts, context = urlsplit(self.url), ssl.create_default_context()
        host, port = parts.hostname or "", parts.port or 0
        with (
            smtplib.SMTP_SSL(host, port, timeout=TIMEOUT_S, context=context)
            if parts.scheme == "smtps"
            else smtplib.SMTP(host, port, timeout=TIMEOUT_S)
        ) as server:
            if parts.username:
                if parts.scheme == "smtp":
                    server.starttls(context=context)
                server.login(unquote(parts.username), unquote(parts.password or ""))
            for each in updates:
                server.send_message(self._message(each))

    def _message(self, alert: Update) -> EmailMessage:
        options, message = self.options, EmailMessage()
        message["From"], message["To"] = expand(options.sender), list(map(expand, options.to))
        message["Subject"] = fill(options.subject, alert.record, _one_line)
        message["Message-ID"], message["Date"] = f"<{alert.id.decode()}@tidemill>", formatdate()
        message.set_content(msgspec.json.format(msgspec.json.encode(alert.record)).decode())
        return message


def _one_line(text: str) -> str:
    """Nor may it be an encoded word, which a mail library would decode into anything."""
    return "".join(each if each.isprintable() else " " for each in text).replace("=?", "= ?")
