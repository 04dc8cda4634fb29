"""The methods of a Result, by topic. Each documents itself and hands over to a layer below."""
