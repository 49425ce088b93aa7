"""Prediction of whether a phrase names something visible, in any language that the sentence model supports.

A logistic regression is fitted to the examples below, which are model-labeled and independent of any corpus.
"""

import numpy as np

from pipeline.labeling.sentences import embed_sentences
from pipeline.labeling.settings import DEFAULT_MODEL

POSITIVE_EXAMPLES = """
dog, cat, horse, elephant, parrot, shark, snake, butterfly, puppy, dinosaur, cow, monkey, flower, tree, forest, beach,
mountain, waterfall, desert, snow, sunset, lightning, volcano, lake, garden, fireworks, car, truck, bicycle,
motorcycle, train, airplane, boat, tractor, helicopter, drone, robot, tank, guitar, piano, drums, violin, trumpet,
pizza, cake, sushi, soup, coffee, barbecue, salad, bread, chocolate, football, tennis, boxing, skiing, surfing,
swimming, yoga, ballet, dancing, skateboarding, fishing, cooking, knitting, painting, welding, juggling, climbing,
haircut, makeup, wedding, parade, concert, skyscraper, lighthouse, stadium, windmill, pyramid, chapel, fortress, gate,
staircase, harbour, kitchen, classroom, farm, smartphone, laptop, camera lens, chair, shoes, dress, sword, doll, toy,
puzzle, chess, tattoo, baby, soldier, clown, zombie, pirate, lego, barbie, batman, superman, mickey mouse, spongebob,
pikachu, godzilla, naruto, sonic the hedgehog, pac-man, tetris, zelda, skyrim, overwatch, terraria, call of duty,
league of legends, the sims, among us, counter-strike, halo, angry birds, fifa, ferrari, iphone, eiffel tower,
taj mahal, golden gate bridge, mount fuji, colosseum
"""
_NEGATIVE_EXAMPLES = """
love, life, world, truth, secret, dream, hope, fear, freedom, luck, peace, happiness, history, future, story, idea,
problem, mistake, reason, power, success, experience, adventure, memory, soul, heart of mine, destiny, challenge,
surprise, moment, amazing, crazy, funny, beautiful, bad, perfect, real, special, epic, strange, dark, deep, little,
big, old, young, golden, blue, red, white, black, free, easy, super, ultimate, final, national, famous, classic,
popular, worst, rare, alone, said, know, think, try, become, found, wait, come, leave, play, win, lose, buy, help,
stop, start, escape, steal, survive, today, tomorrow, yesterday, summer, january, monday, year, hours, week, forever,
finally, already, maybe, nobody, myself, because, however, against, inside, hello, thanks, please, wow, okay, number,
million, second, level, update, news, tips, announcement, release, preview, reveal, interview, tutorial, guide,
analysis, explained, summary, test, ranking, collection, series, movie, film, show, game, song, music, album, single,
playlist, soundtrack, beat, melody, karaoke, acoustic, session, performance, tour, subtitles, dubbed, english,
spanish, german, japanese, korean, russian, mode, mod, server, admin, pro, studio, records, entertainment,
productions, group, team, company, brand, netflix, disney plus, sony, canon, nikon, olympus, travel, vacation,
holiday, trip, tourism, culture, religion, politics, economy, art, design, style, place, location, area, europe, asia,
america, canada, brazil, japan, russia, sweden, egypt, texas, bavaria, tokyo, madrid, chicago, vienna, north, john,
maria, david, anna, carlos, smith, kim, ivan, santos, friends, family, people, boy, mister, saint, king of pop
"""


def classify_texts(texts: list[str], positive_examples: str, negative_examples: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each text's probability and its embedding. The examples of each class are separated by commas."""
    from sklearn.linear_model import LogisticRegression

    positives = [phrase.strip() for phrase in positive_examples.split(",")]
    negatives = [phrase.strip() for phrase in negative_examples.split(",")]
    vectors = embed_sentences(DEFAULT_MODEL, [*positives, *negatives, *texts])
    labels = np.arange(len(positives) + len(negatives)) < len(positives)
    classifier = LogisticRegression(alpha=0.1, class_weight="balanced").fit(vectors[: len(labels)], labels)
    return classifier.predict_proba(vectors[len(labels) :])[:, 1], vectors[len(labels) :]


def predict_picturability(phrases: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each phrase's probability and its embedding."""
    return classify_texts(phrases, POSITIVE_EXAMPLES, _NEGATIVE_EXAMPLES)
