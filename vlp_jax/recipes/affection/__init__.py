"""ChengyuBERT's idiom affection: the emotion and sentiment of Chinese and English idioms."""
