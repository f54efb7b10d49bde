import pytest

from moeforge.runtime import RequestError
from moeforge.runtime.chat_template import ChatTemplate
from tests.tiny_models import tiny_tokenizer

MESSAGES = [{"role": "user", "content": "<é> & {{ 1 + 1 }}"}, {"role": "assistant", "content": "yes"}]


def test_it_renders_the_extensions_of_transformers_as_transformers_does():
    source = """
    {% for message in messages %}
        {% if loop.index > 2 %}{% break %}{% endif %}
        {% generation %}{{ message | tojson }}{% endgeneration %}{{ eos_token }}
    {% endfor %}{{ strftime_now('%Y') | length }}{{ tools is none }}{{ add_generation_prompt }}"""
    expected = tiny_tokenizer().apply_chat_template(
        MESSAGES, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    assert ChatTemplate(source, {"eos_token": "</s>"}).render(MESSAGES) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [("{{ raise_exception('No system role') }}", "No system role"), ("{{ messages.__class__.__mro__ }}", "unsafe")],
)
def test_a_template_can_refuse_but_cannot_reach_python(source, message):
    with pytest.raises(RequestError, match=message):
        ChatTemplate(source, {}).render(MESSAGES)
