"""Words that cannot name a visual concept: function words, and the boilerplate of video titles."""

from pipeline.labeling.languages import MARKER_WORDS
from pipeline.labeling.words import STOP_WORDS, stem_word

_FUNCTION_WORDS = """
about above after again against all almost also always am among another any anyone anything around away because been
before being below best better between both but can cannot could day days did does doing don done down during each
even ever every everyone everything few first full get gets getting goes going gone good got great had has have having
he her here hers him his if just last least less let like look looks made make makes making many me might more most
much must near need never new next no nobody none nor not nothing now off often once one only onto other others our out
over own per really same see she should since so some someone something still such than their them then there these
they thing things those though three through time times together too top toward two under until up upon us use used
using very via vs want way we well went were what when where whether which while whom whose why will within without
would yes yet yours los las con por die den bei zum als sur ses mes son sin al se te tu yo je il si ma
в во на и не с со я мы ты он она они от до из за по для что как это но все или меня мой при без
"""
_BOILERPLATE = """
official oficial officiel offizielles ufficiale video videos vídeo videoclip clip clips audio lyric lyrics letra paroles
trailer tráiler teaser feat ft prod remix mix cover version ver edition original episode ep part chapter season
compilation live stream livestream shorts short vlog hd hq uhd 4k 1080p 720p mv subscribe channel youtube tiktok
instagram viral trending review reaction gameplay walkthrough highlights premiere exclusive remastered visualizer
photo photos picture pictures image img dsc jpg mp4 flickr geotagged hdr untitled view footage
трейлер видео клип премьера обзор стрим
"""
_FILLER = STOP_WORDS | {
    word for words in (_FUNCTION_WORDS, _BOILERPLATE, *MARKER_WORDS.values()) for word in words.split()
}
_BOILERPLATE_STEMS = frozenset(map(stem_word, _BOILERPLATE.split()))


def is_filler(word: str) -> bool:
    return word in _FILLER


def is_boilerplate(word: str) -> bool:
    return stem_word(word) in _BOILERPLATE_STEMS
