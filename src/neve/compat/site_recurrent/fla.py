from _neve_site import stand_in

stand_in(__name__)
