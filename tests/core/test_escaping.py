from automed.core.escaping import escape_control_characters, escape_latex, escape_markdown


def test_control_characters_are_escaped():
    assert escape_control_characters("a\x1b[2Jé") == r"a\x1b[2Jé"


def test_markdown_syntax_is_escaped():
    assert escape_markdown("<b>a|b</b>\n# c") == r"\<b\>a\|b\</b\> \# c"


def test_latex_syntax_is_escaped():
    assert escape_latex("a_b\n\\x<5%") == r"a\_b \textbackslash{}x$<$5\%"
