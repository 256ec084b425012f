"""No character of an answer is lost when its Markdown is rendered."""

import random
import re
from html import unescape

import pytest

from app.http.console.markdown import to_html

# What models write without a fence. Each must be shown as it is, beside any of the others.
CODE = [
    *(
        "2*3*4",
        "2**3**4",
        "(a+b)*(c+d)*e",
        "a * b * c",
        "x**2",
        "价格*数量",
        "$a_1 * b_1$",
        "x > 5",
        "~5 to ~7",
    ),
    *("COUNT(*),", "t.*", "*args,", "**kwargs", "f(*a, **b)", "/* note */", "char **argv", "*p = *q;", "C#"),
    *("__init__", "_private_", "a_b_c", "a~~b~~c", "**/*.py", "*.js", r"C:\dir\*.txt", r"\\host\share"),
    *(r"\(x\)", r"\[y\]", r"\n\t\"", "&amp;", "&#65;", "<b>c</b>", "<T>", "<a@example.com>"),
    *("a[i](x)", "f[0]()", "[1]", "[a](/b)", "![a](b.png)", '[a](https://example.com "title")'),
]
SPANS = {
    "**two words**": "two words",
    "*one*": "one",
    "`a*b*\\_`": "a*b*\\_",
    "[it](https://example.com)": "it",
}
# Each block's source, and what it shows of two lines of text.
BLOCKS = [
    ("{}\n{}", "{} {}"),
    ("## {}\n{}", "{} {}"),
    ("- {}\n\t+ {}", "{} {}"),
    ("* {}\n* {}", "{} {}"),
    ("1. {}\n1. {}", "1. {} 1. {}"),
    ("1984. {}\n2001. {}", "1984. {} 2001. {}"),
    ("> {}\n> {}", "{} {}"),
    ("| {} |\n|:--|\n| {} |", "{} {}"),
    ("{}\n===\n{}", "{} === {}"),
]
PIECES = [
    *"*_~`\\|#>+-=[]()<&!:.\"' \t\n",
    *("**", "```", "\n\n", "\n- ", "\n> ", "\n# ", "\n    ", "\n|-|\n"),
]


def shown(text):
    html = re.sub(r'<li value="(\d+)">', r"\1.", to_html(text))
    return "".join(unescape(re.sub(r'<(?:[^>"]|"[^"]*")*>', "", html)).split())


def test_markup_goes_and_code_beside_it_stays():
    rng = random.Random(0)

    def line():
        parts = ["See", *rng.choices([*CODE, *SPANS, *SPANS], k=rng.randint(1, 6))]
        return " ".join(parts), " ".join(SPANS.get(part, part) for part in parts)

    for _ in range(1000):
        source, expected = [], ""
        for written, visible in rng.choices(BLOCKS, k=3):
            sources, texts = zip(line(), line(), strict=True)
            source += [written.format(*sources), "Then"]
            expected += visible.format(*texts) + "Then"
        assert shown("\n\n".join(source)) == "".join(expected.split()), source


def test_any_text_keeps_every_character_that_is_never_markup():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices([*PIECES, *"abc", "word", "é", "\n7. ", "42"], k=rng.randint(1, 30)))
        kept = [re.sub(r"[-+*_~`\\|#>:.)\s]", "", each) for each in (shown(text), text)]
        assert kept[0] == kept[1], text


@pytest.mark.parametrize(
    "text",
    [
        "| a |\n|---|\n| b || c |",
        "[1]: https://example.com",
        ">>> print(1)",
        "+ added",
        "007. Bond",
        "# Language #",
        "> " * 30 + "deep",
    ],
)
def test_a_block_that_would_lose_more_than_markup_is_shown_as_written(text):
    assert shown(f"**Before**\n\n{text}") == "Before" + "".join(text.split())


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("**Use `a**`, *now*.**", "<strong>Use <code>a**</code>, <em>now</em>.</strong>"),
        ("**Note:** ~~old~~ (***new***)", "<strong>Note:</strong> <s>old</s> (<strong>new</strong>)"),
        ("这是**重点**内容", "这是<strong>重点</strong>内容"),
    ],
)
def test_emphasis_around_words_is_rendered(text, html):
    assert to_html(text).strip() == f"<p>{html}</p>"
