from neve.compat.aliases import stand_in

stand_in(__name__)
