"""Every form in which people save a text file reads the same, and any other is refused."""

import pytest

from ftbus import InvalidInput
from ftbus.textfile import decode_text

MARK = "\ufeff"
UNMARKED = ["utf-8", "utf-16-le", "utf-16-be"]
MARKED = [*UNMARKED, "utf-32-le", "utf-32-be"]
FORMS = [("", each) for each in UNMARKED] + [(MARK, each) for each in MARKED]
# In UTF-16, one byte of 一 is zero, and 😀 takes four bytes.
TEXTS = ["", "7", "\n", "{}", "abc", "a一", "aé", "a😀", '# 训练\nnode = "n1"\n']


@pytest.mark.parametrize(("mark", "encoding"), FORMS)
def test_each_form_gives_the_text_back_however_short_it_is(mark, encoding):
    for text in TEXTS:
        for newline in ("\n", "\r\n", "\r"):
            data = (mark + text.replace("\n", newline)).encode(encoding)
            assert decode_text(data, "a.toml") == text


@pytest.mark.parametrize(("mark", "encoding"), [("", "utf-8"), *((MARK, each) for each in MARKED)])
def test_text_in_utf_8_or_with_a_mark_may_start_with_any_character(mark, encoding):
    for text in ("é", "一", "训练", "😀"):
        assert decode_text((mark + text).encode(encoding), "a.toml") == text


@pytest.mark.parametrize(
    "data",
    [
        "a\n# café\n".encode("cp1252"),
        "a\n# 训练\n".encode("gbk"),
        "a\nb".encode("utf-16")[:-1],
        "a\nb".encode("utf-16-be")[:-1],
        "a\nb".encode("utf-32")[:-1],
    ],
)
def test_a_code_page_or_a_cut_character_is_refused_with_its_line(data):
    with pytest.raises(InvalidInput, match=r"a\.toml, line 2: not UTF-8 .* save the file as UTF-8"):
        decode_text(data, "a.toml")
