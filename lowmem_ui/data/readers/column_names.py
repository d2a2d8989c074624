"""The names that columns usually have, by which a reader tells a header from a title or a row."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from lowmem_ui.settings.schema import COLUMN_SETTINGS, Recipe

NAMES = {
    "chat": "messages conversations conversation chat dialog dialogue turns",
    "prompt": "instruction instructions prompt prompts question questions query user human q problem request "
    "user_message user_input input_text",
    "context": "input inputs context passage",
    "answer": "output outputs answer answers response responses completion assistant reply a target targets gpt bot "
    "solution assistant_message assistant_response output_text target_text",
    "reasoning": "reasoning reasoning_content reasoning_trace thinking think thought thoughts cot complex_cot "
    "chain_of_thought rationale",
    "chosen": "chosen chosen_response chosen_answer chosen_messages chosen_completion chosen_output response_chosen "
    "preferred preferred_output preferred_response accepted",
    "rejected": "rejected rejected_response rejected_answer rejected_messages rejected_completion rejected_output "
    "response_rejected non_preferred_output non_preferred_response dispreferred",
    "system": "system system_prompt systemprompt system_message system_instruction systeminstruction",
    "history": "history",
    "tools": "tools functions",
    "text": "text content body document",
}
_IN_OTHER_LANGUAGES = {
    "prompt": "frage fragen anweisung pregunta preguntas instrucción pergunta perguntas instrução domanda domande "
    "istruzione vraag vragen pytanie pytania otázka fråga spørgsmål spørsmål kysymys kérdés întrebare soru pertanyaan "
    "câu_hỏi вопрос вопросы инструкция питання запитання ερώτηση سؤال السؤال سوال שאלה प्रश्न सवाल প্রশ্ন คำถาม "
    "问题 問題 提问 指令 質問 指示 질문",
    "context": "kontext contexto contexte contesto контекст 上下文 输入 輸入 入力 입력",
    "answer": "antwort antworten respuesta respuestas resposta respostas réponse réponses reponse risposta risposte "
    "antwoord antwoorden odpowiedź odpowiedzi odpověď svar vastaus válasz răspuns cevap yanıt jawaban trả_lời "
    "câu_trả_lời ответ ответы відповідь απάντηση جواب الجواب إجابة الإجابة پاسخ תשובה उत्तर जवाब উত্তর คำตอบ "
    "答案 回答 回复 输出 輸出 答え 応答 出力 답변 대답 답 출력",
}

Named = tuple[tuple[str, str], ...]  # The columns that the user has named, as pairs such as ("prompt", "Question").


def named_in(recipe: Recipe) -> Named:
    named = {setting.removesuffix("_column"): getattr(recipe, setting) for setting in COLUMN_SETTINGS}
    return tuple((part, name) for part, name in named.items() if name)


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """Normalise a name for comparison, ignoring letter case, stray spaces, invisible marks and punctuation."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold())) or name.strip()


PARTS = {plain(name): part for part, names in (*NAMES.items(), *_IN_OTHER_LANGUAGES.items()) for name in names.split()}


def count_known(names: Sequence[str], named: Named) -> int:
    """Count the distinct `names` that are usual column names or that the user has named."""
    wanted = {plain(name) for _, name in named}
    return sum(name in PARTS or name in wanted for name in {plain(name) for name in names if len(name) < 100})
