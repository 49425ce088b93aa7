"""Generic prompts, which represent "none of the job's concepts".

A concept is present in a video to the extent that its name matches the video better than these do. They are grouped
in broad categories, so that a concept such as "animal" is supported by its members instead of competing with them.
"""

TEMPLATE = "a video of {}."  # for the generic prompts, and for the concepts that are compared with them

_MEMBERS = {
    "a person": "talking, walking, running, jumping, sitting, eating, drinking, sleeping, reading, writing, smiling, "
    "crying, hugging, fighting, working, shopping, cleaning, applying makeup, a child playing, an old man, "
    "a woman's face, a crowd, a wedding, a party, an interview, a speech, a meeting, hands, cooking",
    "sports": "football, basketball, baseball, tennis, golf, volleyball, hockey, cricket, bowling, archery, swimming, "
    "gymnastics, boxing, martial arts, cycling, skiing, surfing, skateboarding, weightlifting, athletics, yoga, "
    "rock climbing, horse riding, motor racing",
    "music": "singing, playing guitar, playing piano, drumming, an orchestra, a concert, dancing",
    "an animal": "a dog, a cat, a bird, a horse, a fish, an insect, a cow, a monkey, a snake, an elephant",
    "a vehicle": "a car, a truck, a motorcycle, a train, an airplane, a boat, a bicycle, a tractor",
    "food": "baking, fruit, vegetables, meat, a dessert, a drink, a restaurant meal",
    "nature": "a forest, mountains, the sea, a river, the sky, a field, snow, a desert, flowers, a storm, fire, space",
    "a building": "a house, a city street, a skyscraper, a church, a bridge, a stadium, a factory, a shop",
    "indoors": "a kitchen, a living room, a bedroom, a bathroom, an office, a classroom, a hospital, a workshop",
    "an object": "a phone, a computer, a camera, tools, toys, clothes, furniture, a book, a machine, a weapon, a box",
    "graphics": "a cartoon, a video game, a logo, text on a screen, a slide show, a map, a drawing, a black screen",
}
_SUBCATEGORIES = {"a person": ("sports", "music")}

CATEGORIES = list(_MEMBERS)
TERMS = CATEGORIES + [term for members in _MEMBERS.values() for term in members.split(", ")]


def list_members(category: str) -> list[str]:
    """Return the terms that imply `category`, itself included."""
    descendants = [term for subcategory in _SUBCATEGORIES.get(category, ()) for term in list_members(subcategory)]
    return [category, *_MEMBERS[category].split(", "), *descendants]
